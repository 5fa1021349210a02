"""What a quantizer rounds: the layers' weights, and the tensors between the operators."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

import numpy as np

from onnxrep.fit.gradient import varies
from onnxrep.graph import Graph, Model, Tensor
from onnxrep.ops.gated import Gated
from onnxrep.ops.linear import Linear
from onnxrep.ops.traits import MOVING, RESIZES
from onnxrep.targets.quantizer import Quantizer

WEIGHT_STEPS, ACTIVATION_STEPS = 127, 255  # on each side of zero; from the lowest value to the highest
_KEEPING_A_GRID = MOVING - {"Concat", "ScatterND"} | RESIZES | {"MaxPool", "GlobalMaxPool", "Dropout", "Cast"}
SIGMOID_FLAT = 7.0  # from here on, its result rounds to 0 or 1


class Grid(NamedTuple):
    """The values `step * n`, for whole n from `least` to `most`. The fields broadcast against what is rounded."""

    step: np.ndarray
    least: np.ndarray
    most: np.ndarray

    @staticmethod
    def between(lowest: np.ndarray | float, highest: np.ndarray | float) -> Grid:
        span = np.subtract(highest, lowest, dtype=np.float64)
        step = np.where(span > 0, np.maximum(span / ACTIVATION_STEPS, np.finfo(np.float32).tiny), 1)
        least = np.rint(lowest / step)
        return Grid(step, least, least + ACTIVATION_STEPS)

    @staticmethod
    def of_kernel(kernel: np.ndarray, quantizer: Quantizer) -> Grid:
        axes = tuple(range(quantizer.per_channel, kernel.ndim))
        lowest, highest = (end(kernel, axes, keepdims=True, initial=0).astype(np.float64) for end in (np.min, np.max))
        if not quantizer.symmetric:
            return Grid.between(lowest, highest)
        peak = np.maximum(highest, -lowest)
        most = np.full_like(peak, WEIGHT_STEPS)
        return Grid(np.where(peak > 0, peak / WEIGHT_STEPS, 1), -most, most)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(values / self.step), self.least, self.most) * self.step


def is_quantized(model: Model) -> bool:
    marks = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer")
    return any(mark in node.op for node in model.graph.nodes for mark in marks)


def layers_of(graph: Graph) -> list[Linear]:
    """Those with constant weights. A MatMul goes with the Add of its bias."""
    found = {layer.node: layer for node in graph.nodes if (layer := Linear.of(node)) and layer.has_weights}
    return list(found.values())


def gates_of(graph: Graph) -> list[Gated]:
    return [gate for node in graph.nodes if (gate := Gated.at(node))]


def rounded_tensors(graph: Graph, quantizer: Quantizer, gates: Iterable[Gated]) -> dict[Tensor, tuple[float, float]]:
    """Each tensor that gets a grid of its own, with the bounds that the quantizer puts on its range."""
    inner: set[Tensor] = set()
    floors = {}
    for gate in gates if quantizer.tables else ():
        inner.update(node.output for node in gate.nodes[1:])
        if gate.hard and set(gate.source.users) <= set(gate.nodes) and not gate.source.pins:
            floors[gate.source] = -0.5 / gate.slope
    found = {}
    for tensor in graph.tensors().values():
        maker, reader = tensor.producer, tensor.sole_user
        if not varies(tensor) or tensor in inner or not (tensor.users or tensor.pins):
            continue
        if (maker and maker.op in _KEEPING_A_GRID and varies(maker.inputs[0])) or (
            reader and maker and reader.op in quantizer.fuses
        ):
            continue
        is_flat = quantizer.tables and reader and reader.op == "Sigmoid"
        found[tensor] = (-SIGMOID_FLAT, SIGMOID_FLAT) if is_flat else (floors.get(tensor, -inf), inf)
    return found


def rounded_kernel(kernel: np.ndarray, quantizer: Quantizer) -> np.ndarray:
    return Grid.of_kernel(kernel, quantizer)(kernel)
