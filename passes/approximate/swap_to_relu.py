from __future__ import annotations

from onnxrep.errors import Refusal
from onnxrep.fit.relu.prices import saving
from onnxrep.graph import Node, Tensor
from onnxrep.ops.activation import ACTIVATION_ENDS, Activation
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule(ACTIVATION_ENDS, Phase.APPROXIMATE, exact=False, users_first=True)
def swap_to_relu(node: Node, new: Draft) -> Tensor | None:
    """Replace a costly activation with Relu, for `--relu`. This changes what the model computes.

        before:  x -> Sigmoid -> Mul by x -> y
        after:   x -> Relu -> y

    It takes SiLU, HardSwish, Mish, GELU, ReLU6 and LeakyRelu in any spelling, unless the target runs them as fast as a
    Relu. The Sigmoid of a squeeze-excite becomes a HardSigmoid where the target prices a hard gate lower.
    """
    found = Activation.at(node)
    if found is None or not saving(found, new.context.cost):
        return None
    if found.is_kept:
        raise Refusal("an earlier choice keeps it exact")
    return new.op(found.stand_in, found.source)
