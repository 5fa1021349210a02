from __future__ import annotations

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.ops.activation import ACTIVATION_ENDS, Activation, is_swappable
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule(ACTIVATION_ENDS, Phase.APPROXIMATE, exact=False)
def swap_to_relu(node: Node, new: Draft) -> Tensor | None:
    """Replace SiLU and LeakyRelu with Relu, for `--relu`. This changes what the model computes.

        before:  x -> Sigmoid -> Mul by x -> y
        after:   x -> Relu -> y

    SiLU may also be spelled Swish, `x / (1 + exp(-x))` or onnxruntime's QuickGelu with an alpha of 1, and LeakyRelu
    `max(x, alpha * x)`. A Sigmoid that gates another tensor, as in squeeze-excite, stays.
    """
    found = Activation.at(node)
    if found is None:
        return None
    if not is_swappable(node):
        raise Refusal("an earlier choice keeps it exact")
    return new.op("Relu", found.source)
