"""Recognising `x * gate(x)` as a HardSwish or a GELU, however its constants and factors are arranged."""

from __future__ import annotations

from math import isclose, pi, sqrt
from typing import Any, NamedTuple

import numpy as np

from onnxrep.graph import Node, Tensor

_DEEPEST = 6
_GELUS = {"Erf": ("none", [0, sqrt(0.5)]), "Tanh": ("tanh", [0, sqrt(2 / pi), 0, 0.044715 * sqrt(2 / pi)])}


class Idiom(NamedTuple):
    op: str
    inputs: list[Any]
    attrs: dict[str, Any]


def number(tensor: Tensor, beside: Tensor) -> float | None:
    """A constant that is one number, and leaves the rank of the other operand as it is."""
    value = (
        tensor.value if tensor.is_constant and tensor.size == 1 and (tensor.rank or 0) <= (beside.rank or 0) else None
    )
    return None if value is None else float(value.item())


def gated_activation(node: Node) -> Idiom | None:
    factors, scale = _factors(node, 2) if node.op != "Add" else ([], 1)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        last = gate.private_producer
        if last is None:
            continue
        if last.op in ("HardSigmoid", "Clip") and _is_hard_sigmoid(last, x, scale):
            return Idiom("HardSwish", [x], {})
        for one, curve in (last.inputs, last.inputs[::-1]) if last.op == "Add" else ():
            inner = curve.private_producer
            if inner and inner.op in _GELUS and number(one, x) == 1 and _agree([scale], [0.5]):
                approximate, coefficients = _GELUS[inner.op]
                if _agree(_polynomial(inner.inputs[0], x, _DEEPEST), coefficients):
                    return Idiom("Gelu", [x], {"approximate": approximate})
    return None


def _factors(node: Node, depth: int) -> tuple[list[Tensor], float]:
    """A nest of products as its tensors and one number."""
    factors: list[Tensor] = []
    scale = 1.0
    for place, (tensor, other) in enumerate((node.inputs, node.inputs[::-1])):
        divides, inner = node.op == "Div" and place == 1, tensor.private_producer
        if value := number(tensor, other):
            scale *= 1 / value if divides else value
        elif divides:
            return [tensor] * 3, 1
        elif depth and inner and inner.op in ("Mul", "Div"):
            more, value = _factors(inner, depth - 1)
            factors, scale = factors + more, scale * value
        else:
            factors.append(tensor)
    return factors, scale


def _is_hard_sigmoid(node: Node, x: Tensor, scale: float) -> bool:
    line = _polynomial(node.inputs[0], x, _DEEPEST)
    if line is None or len(line) != 2:
        return False
    if node.op == "Clip":
        bounds = [node.argument(1, "min"), node.argument(2, "max")]
    else:
        line, bounds = line * node.attrs.get("alpha", 0.2) + [node.attrs.get("beta", 0.5), 0], [0.0, 1.0]
    is_bounded = all(isinstance(bound, float) for bound in bounds)
    return is_bounded and _agree(np.array([*line, *bounds]) * scale, [0.5, 1 / 6, 0, 1])


def _polynomial(tensor: Tensor, x: Tensor, depth: int) -> np.ndarray | None:
    """Its coefficients in x, the lowest first."""
    if tensor is x:
        return np.array([0.0, 1.0])
    if (value := number(tensor, x)) is not None:
        return np.array([value])
    node = tensor.private_producer
    if not depth or node is None or node.op not in ("Add", "Mul", "Div", "Pow"):
        return None
    a, b = (_polynomial(each, x, depth - 1) for each in node.inputs)
    if a is None or b is None:
        return None
    if node.op == "Add":
        return np.polyadd(a[::-1], b[::-1])[::-1]
    if node.op == "Mul":
        return np.convolve(a, b)
    if node.op == "Div":
        return a / b if len(b) == 1 else None
    return np.convolve(np.convolve(a, a), a if b[0] == 3 else [1]) if b.tolist() in ([2], [3]) else None


def _agree(found: Any, wanted: list[float]) -> bool:
    """Up to the rounding of a few constants to fp32."""
    return (
        found is not None
        and len(found) == len(wanted)
        and all(isclose(a, b, rel_tol=3e-7) for a, b in zip(found, wanted))
    )
