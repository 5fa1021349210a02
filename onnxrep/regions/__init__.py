"""Between operators and the algebra: lifting nodes to maps, tracing regions of them, and emitting a map again."""

from onnxrep.ops.constants import weights_of
from onnxrep.regions.emit import Plan, cheaper_plan, plan
from onnxrep.regions.lift import LIFTED_OPS, WEIGHTED_OPS, channel_axes
from onnxrep.regions.path import Path, in_series
from onnxrep.regions.pointwise import POINTWISE_OPS, foldable, per_channel, scale_and_shift
from onnxrep.regions.sums import SUM_OPS, terms_of
from onnxrep.regions.trace import Branch, in_parallel, steps_into, trace_branch

__all__ = [
    "LIFTED_OPS",
    "POINTWISE_OPS",
    "SUM_OPS",
    "WEIGHTED_OPS",
    "Branch",
    "Path",
    "Plan",
    "channel_axes",
    "cheaper_plan",
    "foldable",
    "in_parallel",
    "in_series",
    "per_channel",
    "plan",
    "scale_and_shift",
    "steps_into",
    "terms_of",
    "trace_branch",
    "weights_of",
]
