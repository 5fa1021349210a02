"""Tensors that are infinite by design, such as a masked score or the Log of zero. Zero times those is NaN."""

from __future__ import annotations

import numpy as np

from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.ops.traits import WEIGHTED

_STOPS = WEIGHTED | {"Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softmax"}
_SEARCHED_TENSORS = 32


def may_be_infinite(tensor: Tensor) -> bool:
    """Whether a pole or an infinite constant comes shortly before it, with no layer or saturation between."""
    pending, seen = [tensor], {tensor}
    while pending and len(seen) < _SEARCHED_TENSORS:
        tensor = pending.pop(0)
        node = tensor.producer
        if tensor.is_constant:
            if (values := tensor.value) is not None and np.isinf(values).any():
                return True
        elif node and node.op not in _STOPS:
            if _has_pole(node):
                return True
            inputs = node.inputs[:1] if node.op == "Clip" else node.inputs
            fresh = [each for each in inputs if each.dtype in FLOATS and each not in seen]
            seen.update(fresh)
            pending += fresh
    return False


def _has_pole(node: Node) -> bool:
    if node.op == "Pow":
        return (exponent := node.inputs[1].value) is not None and bool((exponent < 0).any())
    return node.op in ("Log", "Reciprocal") or (node.op == "Div" and node.inputs[0].is_constant)
