"""Whether two models compute the same, by running both in onnxruntime."""

from onnxrep.check.equivalence import check
from onnxrep.check.feeds import Inputs
from onnxrep.check.runner import Runner
from onnxrep.check.watch import Watch, require_runnable, watch_list

__all__ = ["Inputs", "Runner", "Watch", "check", "require_runnable", "watch_list"]
