"""Whether two models compute the same, by running both in onnxruntime."""

from onnxrep.check.equivalence import check
from onnxrep.check.watch import Watch, watch_list

__all__ = ["Watch", "check", "watch_list"]
