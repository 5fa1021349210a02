"""Whether two models compute the same, by running both in onnxruntime."""

from onnxrep.check.equivalence import Watch, check, require_runnable, watch_list
from onnxrep.check.feeds import Inputs
from onnxrep.check.runner import Runner

__all__ = ["Inputs", "Runner", "Watch", "check", "require_runnable", "watch_list"]
