"""The activations that Relu can stand in for, however they are spelled."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxrep.graph import Node, Tensor

QUICK_GELU = "com.microsoft::QuickGelu"  # onnxruntime's optimizer saves SiLU as this, with an alpha of 1
ACTIVATION_ENDS = ("Mul", "Div", "Swish", "LeakyRelu", "Max", QUICK_GELU)  # the last operator of each spelling


class Activation(NamedTuple):
    """`x * sigmoid(alpha * x)`, or if it is leaky, `max(x, alpha * x)`."""

    source: Tensor
    alpha: float = 1.0
    leaky: bool = False

    @staticmethod
    def at(node: Node) -> Activation | None:
        """The activation that ends in this node."""
        if node.op == "LeakyRelu":
            return Activation(node.inputs[0], node.attrs.get("alpha", 0.01), leaky=True)
        if node.op == "Swish":
            alpha = node.attrs.get("alpha", 1.0)
            return Activation(node.inputs[0], alpha) if alpha > 0 else None
        if node.op == QUICK_GELU and node.proto:
            return Activation(node.inputs[0]) if [each.f for each in node.proto.attribute] == [1] else None
        if node.op not in ("Mul", "Div", "Max") or len(node.inputs) != 2:
            return None
        for first, other in (node.inputs, node.inputs[::-1])[: 1 if node.op == "Div" else 2]:
            source, factor = _multiple(first)
            if factor != 1:
                continue
            if node.op == "Max":
                scaled, alpha = _multiple(other)
                if scaled is source and 0 < alpha < 1:
                    return Activation(source, alpha, leaky=True)
            elif (_sigmoid_of if node.op == "Mul" else _denominator_of)(other) is source:
                return Activation(source)
        return None

    def apply(self, x: np.ndarray) -> np.ndarray:
        scaled = self.alpha * x
        return np.where(x > 0, x, scaled) if self.leaky else x * (1 + np.tanh(scaled / 2)) / 2


def is_swappable(node: Node) -> bool:
    return not (node.output.kept and node.output.kept.forbids_a_swap)


def _sigmoid_of(tensor: Tensor) -> Tensor | None:
    node = tensor.producer
    if node and node.op == "Sigmoid":
        source, factor = _multiple(node.inputs[0])
        return source if factor == 1 else None
    if node and (node.op == "Reciprocal" or (node.op == "Div" and _scalar(node.inputs[0], node.inputs[1]) == 1)):
        return _denominator_of(node.inputs[-1])
    return None


def _denominator_of(tensor: Tensor) -> Tensor | None:
    """The x of `1 + exp(-x)`."""
    node = tensor.producer
    for one, power in (node.inputs, node.inputs[::-1]) if node and node.op == "Add" else ():
        if _scalar(one, power) == 1 and power.producer and power.producer.op == "Exp":
            source, factor = _multiple(power.producer.inputs[0])
            return source if factor == -1 else None
    return None


def _multiple(tensor: Tensor) -> tuple[Tensor, float]:
    """Sees through one Neg or Mul by a number, to the tensor that feeds both sides of an activation."""
    node = tensor.producer
    if node and tensor.sole_user:
        if node.op == "Neg":
            return node.inputs[0], -1
        for source, constant in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
            if (factor := _scalar(constant, source)) is not None:
                return source, factor
    return tensor, 1


def _scalar(constant: Tensor, beside: Tensor) -> float | None:
    values = constant.value if constant.size == 1 and (constant.rank or 0) <= (beside.rank or 0) else None
    return None if values is None else float(values.item())
