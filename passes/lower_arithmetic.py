from __future__ import annotations

from functools import reduce

import numpy as np

from onnxrep.graph import Draft, Node, Tensor
from onnxrep.regions import scale_and_shift, weights_of
from onnxrep.targets import Target
from onnxrep.targets.build import power, scaled
from onnxrep.targets.rule import lowering
from onnxrep.targets.target import OPERATOR

_EXPONENTS = {"Reciprocal": -1.0, "Sqrt": 0.5}


@lowering(["Sub", "Div", "Neg", "Sum", "Mean", "BatchNormalization", *_EXPONENTS], mends=(OPERATOR, "operands"))
def lower_arithmetic(node: Node, new: Draft, target: Target) -> Tensor | None:
    """Spell arithmetic with Add, Mul and Pow.

        before:  a - b,       a / b
        after:   a + b * -1,  a * Pow(b, -1)

    Also Neg, Reciprocal, Sqrt, Mean, a Sum that broadcasts, and BatchNormalization.
    """
    if form := scale_and_shift(node):
        return scaled(new, form.source, form.scale, form.shift)
    first, *rest = node.inputs
    if node.op in _EXPONENTS:
        return power(new, first, _EXPONENTS[node.op])
    if node.op == "Neg":
        return scaled(new, first, -1.0)
    if node.op in ("Sum", "Mean"):
        total = reduce(lambda a, b: new.op("Add", a, b), sorted(node.inputs, key=lambda tensor: tensor.is_constant))
        return scaled(new, total, 1 / len(node.inputs)) if node.op == "Mean" else total
    if node.op == "BatchNormalization":
        return None
    (second,) = rest
    values = weights_of(second).astype(np.float64) if second.is_constant else None
    if node.op == "Sub":
        return new.op("Add", first, scaled(new, second, -1.0) if values is None else -values)
    return new.op("Mul", first, power(new, second, -1) if values is None else 1 / values)
