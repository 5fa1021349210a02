"""Which channels of which tensors must share one positive scale, and which cannot take any."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import numpy as np
from onnx import TensorProto

from onnxrep.graph import Builder, Graph, Node, Tensor
from onnxrep.graph.evaluate import CannotEvaluate, evaluate
from onnxrep.graph.window import pad_widths
from onnxrep.ops.linear import Linear
from onnxrep.ops.traits import GLOBAL_POOLS, MEASURING, POOLS, RESHAPES, SUMS
from onnxrep.regions.resize import repetition

FIXED = 0  # the class of every channel that must keep its value
_COMMUTING = POOLS | GLOBAL_POOLS | {"Relu", "LeakyRelu", "PRelu", "Identity"}  # with a positive scale
_SHUFFLING = RESHAPES | {"Transpose", "Split", "Slice", "Gather", "SpaceToDepth", "DepthToSpace"}


def scalable(node: Node) -> Linear | None:
    """A layer whose weights can undo a scale on each input channel and put one on each output channel."""
    layer = Linear.of(node) if node.op in ("Conv", "Gemm") else None
    if not layer or not layer.is_plain or not layer.has_weights or layer.weight.dtype != TensorProto.FLOAT:
        return None
    (rows, columns, *_), bias = layer.shape, layer.bias
    fits = (rows, columns * layer.groups) == (_width(layer.output), _width(layer.source)) and not rows % layer.groups
    return layer if fits and (bias is None or (bias.is_constant and bias.shape in ((rows,), (1, rows)))) else None


def draft_scaled(new: Builder, layer: Linear, slope: float, offset: float) -> Tensor:
    """A scalable layer again, as `slope * layer + offset`."""
    shift = np.broadcast_to(layer.shift().ravel(), layer.shape[0])
    return layer.draft(new, layer.kernel().astype(np.float64) * slope, shift * slope + offset)


def channel_classes(
    graph: Graph, bridges: Mapping[Node, Tensor] = {}, gates_first: bool = False
) -> dict[Tensor, np.ndarray]:
    """For each tensor, the class of each channel on its second axis. Classes are small whole numbers.

    `bridges` are the nodes of activations that will let scales pass, each with its activation's input.
    A product carries the scales of its features or, with `gates_first`, those of a gate that can have any.
    Amid a shuffle, where the second axis holds no channels, a tensor has just the list of its classes.
    """
    ids: dict[Tensor, np.ndarray] = {}
    amid: dict[Tensor, np.ndarray] = {}  # the class of each element
    ties: list[tuple[np.ndarray, np.ndarray]] = []
    count = 1

    def of(tensor: Tensor) -> np.ndarray:
        return ids.setdefault(tensor, np.full(_width(tensor), FIXED))

    def fix(tensor: Tensor) -> None:
        ties.append((of(tensor), np.zeros_like(of(tensor))))

    def shuffle(node: Node) -> bool:
        x = node.inputs[0]
        if not (moved := _moved(node, amid[x] if x in amid else of(x))):
            return False
        for tensor, each in zip(node.outputs, moved):
            rows = np.moveaxis(each, 1, 0).reshape(each.shape[1], -1)
            if (rows == rows[:, :1]).all():
                ids[tensor] = rows[:, 0].astype(int)
            else:
                amid[tensor], ids[tensor] = each, np.flatnonzero(np.bincount(each.ravel()))
        return True

    for node in graph.nodes:
        if node.op in MEASURING:
            continue
        is_amid = any(tensor in amid for tensor in node.inputs)
        carried = [] if is_amid else carried_inputs(node)
        if gates_first and node.op == "Mul" and carried and _are_alike(*node.inputs):
            carried = [1 - carried[0]] if of(node.inputs[1 - carried[0]]).any() else carried
        if not carried and node.op in _SHUFFLING and shuffle(node):
            continue
        if node in bridges and bridges[node] not in amid:
            ids[node.output] = of(bridges[node])
            continue
        if scalable(node) and not is_amid:
            of(node.inputs[0])
            ids[node.output] = np.arange(count, count := count + _width(node.output))
            continue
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
    classes = merged(count, ties)
    return {tensor: classes[own] for tensor, own in ids.items()}


def _moved(node: Node, classes: np.ndarray) -> list[np.ndarray] | None:
    """The classes of the elements of a node's results, from those of its input's channels or elements."""
    x, *settings = node.inputs
    shaped = all(tensor.size and (tensor.rank or 0) > 1 for tensor in (x, *node.outputs))
    if not shaped or not classes.any() or not all(tensor.is_constant or not tensor.name for tensor in settings):
        return None
    if classes.ndim == 1:
        classes = np.broadcast_to(classes.astype(np.int32).reshape(-1, *[1] * (len(x.shape or ()) - 2)), x.shape)  # type: ignore[arg-type]
    try:
        return evaluate(node, [classes, *(tensor.value for tensor in settings)])
    except CannotEvaluate:
        return None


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
    if node.op == "Mul":
        return sorted((i for i in alike if not node.inputs[i].is_constant), key=lambda i: _as_gate(node.inputs[i]))[:1]
    if node.op == "Div":
        return [0] if 0 in alike and node.inputs[1].is_constant else []
    if len(node.outputs) > 1 or _width(x) != _width(y):
        return []
    if node.op in RESHAPES:
        return [0] if _area(x) == _area(y) == 1 else []
    if node.op == "ReduceMean":
        axes = node.argument(1, "axes")
        return [0] if axes and all(axis % (x.rank or 1) > 1 for axis in axes) else []
    if node.op == "Pad":
        widths = pad_widths(node, rank)
        return [0] if widths and widths[1] == (0, 0) and node.argument(2, "value", 0) in (0, [0]) else []
    commutes = node.op in _COMMUTING or repetition(node) is not None
    return [0] if commutes else []


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.rank == b.rank and _width(a) == _width(b)


def _as_gate(tensor: Tensor) -> tuple[float, bool]:
    """Of features and their gate, the gate is the smaller, or else the bounded one."""
    return -_area(tensor), tensor.producer is not None and tensor.producer.op in ("Sigmoid", "HardSigmoid", "Clip")


def _area(tensor: Tensor) -> float:
    return prod(size or np.inf for size in (tensor.shape or ())[2:])


def merged(count: int, ties: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """For each number, the lowest that it is tied to."""
    lowest = np.arange(count)
    left, right = (np.concatenate([np.zeros(0, int), *(pair[side] for pair in ties)]) for side in (0, 1))
    while (lowest[left] != lowest[right]).any():
        ends = lowest[left], lowest[right]
        np.minimum.at(lowest, np.maximum(*ends), np.minimum(*ends))
        while (lowest != lowest[lowest]).any():
            lowest = lowest[lowest]
    return lowest
