from __future__ import annotations

from onnxrep.graph import Node, Tensor
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": False, "Mul": 1, "Div": 1, "Pow": 1, "And": True}
_MOST_READ = 1 << 16


@rule(_NEUTRAL, Phase.CLEAN, late=True)
def remove_neutral_operands(node: Node, new: Draft) -> Tensor | None:
    """Remove arithmetic that changes no value.

        before:  x -> Mul by 1 -> Add 0 -> y
        after:   x is y

    It stays if the constant enlarges `x`.
    """
    for x, operand in (node.inputs, node.inputs[::-1])[: 1 if node.op in ("Sub", "Div", "Pow") else 2]:
        if operand.is_constant and (operand.size or 0) <= _MOST_READ and not node.output.kept:
            keeps_shape = operand.shape == () or (x.sizes is not None and x.sizes == node.output.sizes)
            if keeps_shape and (values := operand.value) is not None and (values == _NEUTRAL[node.op]).all():
                return x
    return None
