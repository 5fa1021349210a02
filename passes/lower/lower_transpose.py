from __future__ import annotations

from itertools import product

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.rewrite.build import reshaped
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering
from onnxrep.targets.constraints import order_of
from onnxrep.targets.target import OPERATOR


@lowering(["Transpose"], mends=(OPERATOR, "orders"))
def lower_transpose(node: Node, new: Draft) -> Tensor | None:
    """Make a Transpose of two that the target has, or turn it into a Reshape.

        before:  x -> Transpose (0, 3, 1, 2) -> y
        after:   x -> Transpose (0, 2, 3, 1) -> Transpose (0, 2, 3, 1) -> y

    One that only moves axes of size 1 is a Reshape.
    """
    x, order = node.inputs[0], order_of(node)
    shape = x.shape or ()
    moved = [axis for axis in order if shape[axis] != 1]
    if order[0] == 0 and moved == sorted(moved):
        return reshaped(new, x, [shape[axis] for axis in order[1:]])
    allowed = (new.context.target.constraints("Transpose") or {}).get("orders", ())
    for first, second in product([each for each in allowed if sorted(each) == sorted(order)], repeat=2):
        if np.take(first, second).tolist() == order:
            return new.op("Transpose", new.op("Transpose", x, perm=first), perm=second)
    return None
