from __future__ import annotations

from functools import reduce

import numpy as np

from onnxrep.errors import Refusal
from onnxrep.graph import Draft, Node, Tensor
from onnxrep.graph.storage import NUMPY_TYPES
from onnxrep.regions import weights_of
from onnxrep.targets import Target
from onnxrep.targets.build import scaled
from onnxrep.targets.rule import lowering
from onnxrep.targets.target import OPERATOR


@lowering(["Clip", "Max", "Min"], mends=(OPERATOR, "operands"))
def lower_bounds(node: Node, new: Draft, target: Target) -> Tensor | None:
    """Turn Clip, Max and Min into Relus.

        before:  x -> Clip to 0 and 6 -> y
        after:   r = Relu(x);  y = r - Relu(r - 6)

    A value between the bounds passes through unrounded, however small it is. The Min of computed tensors is the negated
    Max of their negatives.
    """
    if node.op == "Clip":
        low, high = node.argument(1, "min", -np.inf), node.argument(2, "max", np.inf)
        if low is None or high is None:
            raise Refusal("its bounds are computed at run time")
        return _bounded(new, _bounded(new, node.inputs[0], np.array(low), 1), np.array(high), -1)
    sign = 1 if node.op == "Max" else -1
    computed = [tensor for tensor in node.inputs if not tensor.is_constant]
    bounds = [weights_of(tensor).astype(np.float64) for tensor in node.inputs if tensor.is_constant]
    if not bounds and OPERATOR not in target.objections(node):
        return None
    if len(computed) == 1:
        y = computed[0]
    elif target.constraints("Max") is not None:
        y = scaled(new, new.op("Max", *(scaled(new, tensor, sign) for tensor in computed)), sign)
    else:
        y = reduce(lambda a, b: _moved(new, a, new.op("Sub", *(b, a)[::sign]), sign), computed)
    if any(bound.ndim > (y.rank or 0) for bound in bounds):
        raise Refusal("its bound has more axes than the tensor")
    return reduce(lambda x, bound: _bounded(new, x, bound, sign), bounds, y)


def _bounded(new: Draft, x: Tensor, bound: np.ndarray, sign: int) -> Tensor:
    """At least the bound for a sign of 1, and at most the bound for -1."""
    if bound.size == 1 and sign * bound <= -min(np.finfo(NUMPY_TYPES[x.dtype]).max, np.finfo(np.float32).max):
        return x
    if bound.size == 1 and not bound:
        return scaled(new, new.op("Relu", scaled(new, x, sign)), sign)
    return _moved(new, x, new.op("Add", scaled(new, x, -sign), sign * bound), sign)


def _moved(new: Draft, x: Tensor, shortfall: Tensor, sign: int) -> Tensor:
    return new.op("Add", x, scaled(new, new.op("Relu", shortfall), sign))
