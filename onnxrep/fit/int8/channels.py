"""Which channels of which tensors must share one positive scale, and which cannot take any."""

from __future__ import annotations

from math import prod

import numpy as np
from onnx import TensorProto

from onnxrep.graph import Graph, Node, Tensor
from onnxrep.ops.linear import Linear
from onnxrep.ops.traits import GLOBAL_POOLS, MEASURING, POOLS, RESHAPES, SUMS
from onnxrep.regions.resize import repetition

FIXED = 0  # the class of every channel that must keep its value
_COMMUTING = POOLS | GLOBAL_POOLS | {"Relu", "LeakyRelu", "PRelu", "Identity"}  # with a positive scale


def scalable(node: Node) -> Linear | None:
    """A layer whose weights can undo a scale on each input channel and put one on each output channel."""
    layer = Linear.of(node) if node.op in ("Conv", "Gemm") else None
    if not layer or not layer.is_plain or not layer.has_weights or layer.weight.dtype != TensorProto.FLOAT:
        return None
    (rows, columns, *_), bias = layer.shape, layer.bias
    fits = (rows, columns * layer.groups) == (_width(layer.output), _width(layer.source)) and not rows % layer.groups
    return layer if fits and (bias is None or (bias.is_constant and bias.shape in ((rows,), (1, rows)))) else None


def channel_classes(graph: Graph) -> dict[Tensor, np.ndarray]:
    """For each tensor with channels on its second axis, the class of each. Classes are small whole numbers."""
    ids: dict[Tensor, np.ndarray] = {}
    ties: list[tuple[np.ndarray, np.ndarray]] = []
    count = 1

    def of(tensor: Tensor) -> np.ndarray:
        return ids.setdefault(tensor, np.full(_width(tensor), FIXED))

    def fix(tensor: Tensor) -> None:
        ties.append((of(tensor), np.zeros_like(of(tensor))))

    for node in graph.nodes:
        if node.op in MEASURING:
            continue
        if scalable(node):
            of(node.inputs[0])
            ids[node.output] = np.arange(count, count := count + _width(node.output))
            continue
        carried = carried_inputs(node)
        for place, tensor in enumerate(node.inputs):
            if place not in carried:
                fix(tensor)
        if node.op in ("Concat", "Split") and carried:
            ends = np.cumsum([_width(tensor) for tensor in node.outputs])
            ids.update(zip(node.outputs, np.split(np.concatenate([of(node.inputs[i]) for i in carried]), ends[:-1])))
        elif carried:
            ids[node.output] = of(node.inputs[carried[0]])
            ties += [(ids[node.output], of(node.inputs[place])) for place in carried[1:]]
    for tensor in list(ids):
        if tensor.pins or any(user.graph is not graph for user in tensor.users):
            fix(tensor)
    classes = _merged(count, ties)
    return {tensor: classes[own] for tensor, own in ids.items()}


def _width(tensor: Tensor) -> int:
    return (tensor.shape[1] or 0) if tensor.shape and len(tensor.shape) > 1 else 0


def carried_inputs(node: Node) -> list[int]:
    """The inputs whose channels' scales come out unchanged. The others must have none."""
    if not node.inputs or not node.outputs or not all(map(_width, node.outputs)):
        return []
    x, y, rank = node.inputs[0], node.output, node.output.rank or 0
    if node.op in ("Concat", "Split"):
        parts = list(range(len(node.inputs))) if node.op == "Concat" else [0]
        return parts if node.attrs.get("axis", 0) % rank == 1 and all(_width(node.inputs[i]) for i in parts) else []
    alike = [i for i, tensor in enumerate(node.inputs) if tensor.rank == rank and _width(tensor) == _width(y)]
    if node.op in SUMS or node.op == "Max":
        return alike if len(alike) == len(node.inputs) else []
    if node.op == "Mul":  # of features and a gate, which is the smaller
        return sorted((i for i in alike if not node.inputs[i].is_constant), key=lambda i: -_area(node.inputs[i]))[:1]
    if len(node.outputs) > 1 or _width(x) != _width(y):
        return []
    if node.op in RESHAPES:
        return [0] if _area(x) == _area(y) == 1 else []
    if node.op == "ReduceMean":
        axes = node.argument(1, "axes")
        return [0] if axes and all(axis % (x.rank or 1) > 1 for axis in axes) else []
    commutes = node.op in _COMMUTING or repetition(node) is not None
    return [0] if commutes else []


def _area(tensor: Tensor) -> float:
    return prod(size or np.inf for size in (tensor.shape or ())[2:])


def _merged(count: int, ties: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """For each number, the lowest that it is tied to."""
    lowest = np.arange(count)
    left, right = (np.concatenate([np.zeros(0, int), *(pair[side] for pair in ties)]) for side in (0, 1))
    while (lowest[left] != lowest[right]).any():
        ends = lowest[left], lowest[right]
        np.minimum.at(lowest, np.maximum(*ends), np.minimum(*ends))
        while (lowest != lowest[lowest]).any():
            lowest = lowest[lowest]
    return lowest
