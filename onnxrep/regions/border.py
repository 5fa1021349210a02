"""Padding with one value for each channel, which ONNX has no operator for and exporters spell in many ways.

It is recognised by what it computes: the nodes run on a tensor whose elements are all different, and the result shows
where each one went.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from math import prod

import numpy as np
from onnx import TensorProto

from onnxrep.algebra import Cost, diagonal
from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.graph.evaluate import NUMPY_OPS, CannotEvaluate, compute
from onnxrep.ops.traits import MEASURING, MOVING
from onnxrep.regions.path import Path, layout

BORDER_OPS = frozenset({"ScatterND", "Concat", "Where", "Add"})
_ARITHMETIC = ("Add", "Sub", "Mul")
# Sums and products count as moves where they hold a mask or a border; `_is_affine` keeps them linear.
_DATA_OPS = MOVING.intersection(NUMPY_OPS) | {"Where", *_ARITHMETIC}
# Piecewise linear in the sizes, so a size beyond their constants shows how they act at every larger one.
_SIZE_OPS = _DATA_OPS | MEASURING | {"Neg", "Cast", "Range", "ConstantOfShape", "Equal", "Less", "Greater"}
_MOST_NODES, _MOST_SOURCES, _MOST_ELEMENTS, _LONGEST_PROBE = 4096, 12, 1 << 26, 1024
_FIRST_TAG, _DEEPEST_MASK = 1 << 20, 4


def lift_border(target: Tensor, axis: int) -> Path | None:
    """`target` as some earlier tensor with a border around it."""
    node = target.producer
    if node is None or node.op not in BORDER_OPS or (target.rank or 0) < 3:
        return None
    if node.op == "Concat" and node.attrs["axis"] % (target.rank or 1) in (0, axis):
        return None
    if node.op == "Add" and not any(map(_follows_from_sizes, node.inputs)):
        return None
    for source, nodes in islice(_regions(target), _MOST_SOURCES):
        found = layout(source, axis)
        grows = any(inner.op in ("Pad", "Concat") for inner in nodes)
        if not found or not grows or source.rank != target.rank or source.dtype != target.dtype:
            continue
        borders = [_border(source, target, axis, shape, nodes) for shape in _probe_shapes(source, axis, nodes)]
        first = borders[0] if borders else None
        if first and all(b and b[0] == first[0] and np.array_equal(b[1], first[1]) for b in borders):
            axes = [a._replace(before=before, after=after) for a, (before, after) in zip(found[1], first[0])]
            affine = replace(diagonal(found[0], axes), fill=first[1] if first[1].any() else None)
            return Path(source, affine, axis, axis, Cost(0, 2 * affine.elements_out, len(nodes)), nodes)
    return None


def _follows_from_sizes(tensor: Tensor, depth: int = 0) -> bool:
    """A constant, or a mask that is built at run time."""
    node = tensor.producer
    if tensor.is_constant or not tensor.name or (node and node.op in ("ConstantOfShape", "Shape")):
        return True
    return bool(node and depth < _DEEPEST_MASK and all(_follows_from_sizes(t, depth + 1) for t in node.inputs[:3]))


def _regions(target: Tensor) -> Iterator[tuple[Tensor, list[Node]]]:
    """Ever larger sets of nodes that compute `target` from one tensor, and whose other results nothing else reads."""
    nodes: dict[Node, None] = {}
    order = count()
    frontier, seen = [(0, next(order), target)], {target}
    while frontier and len(nodes) < _MOST_NODES:
        tensor = heapq.heappop(frontier)[2]
        if nodes and not frontier and tensor.dtype in FLOATS:
            yield tensor, list(nodes)
        node = tensor.producer
        if node is None or node.graph is not target.graph or tensor.kept or not _is_affine(node):
            return
        if tensor is not target and (tensor.pins or not all(user in nodes for user in tensor.users)):
            return
        nodes[node] = None
        for source in node.inputs:
            if source.name and not source.is_constant and source not in seen:
                seen.add(source)
                heapq.heappush(frontier, (-source.producer.rank if source.producer else 1, next(order), source))


def _is_affine(node: Node) -> bool:
    data = [tensor for tensor in node.inputs if tensor.dtype in FLOATS and not tensor.is_constant]
    if node.output.dtype not in FLOATS:
        return node.op in _SIZE_OPS and (not data or node.op in MEASURING)
    if node.op == "Cast":
        return node.inputs[0].dtype == node.output.dtype
    return node.op == "ConstantOfShape" or (node.op in _DATA_OPS and (node.op != "Mul" or len(data) < 2))


def _probe_shapes(source: Tensor, axis: int, nodes: Sequence[Node]) -> list[tuple[int, ...]]:
    assert source.shape is not None
    if None not in source.shape:
        return [source.shape]  # type: ignore[list-item]
    constants = {t for node in nodes for t in node.inputs if t.is_constant and t.dtype not in FLOATS}
    values = [tensor.value for tensor in constants if (tensor.size or 0) <= 64]
    if len(values) < len(constants):
        return []
    sizes = {abs(n) for value in values if value is not None for n in value.ravel().tolist()}
    beyond = max((n for n in sizes if n < 2**31 - 1), default=0) + 2
    if beyond > _LONGEST_PROBE:
        return []
    dynamic = [i for i, n in enumerate(source.shape) if n is None]
    small = [n or (1 if i == 0 else 2 + i) for i, n in enumerate(source.shape)]
    return [tuple(small), *(tuple(beyond if i == grown else n for i, n in enumerate(small)) for grown in dynamic)]


def _border(
    source: Tensor, target: Tensor, axis: int, shape: tuple[int, ...], nodes: Sequence[Node]
) -> tuple[list[tuple[int, int]], np.ndarray] | None:
    """The widths and values of the border that the nodes put around a source of this shape."""
    if prod(shape) > _MOST_ELEMENTS:
        return None
    mixes = any(node.op in _ARITHMETIC and node.output.dtype in FLOATS for node in nodes)
    kind = np.float64 if mixes or prod(shape) >= 1 << 23 or source.dtype != TensorProto.FLOAT else np.float32
    tags = np.arange(_FIRST_TAG, _FIRST_TAG + prod(shape), dtype=kind).reshape(shape)
    try:
        result = compute(target, {source: tags})
        at_zero = compute(target, {source: np.zeros_like(tags)}) if mixes else None
    except CannotEvaluate:
        return None
    if result.ndim != len(shape) or not result.size:
        return None
    corner = np.unravel_index(np.argmax(result == _FIRST_TAG), result.shape)
    inside = tuple(slice(start, start + n) for start, n in zip(corner, shape))
    widths = [(int(start), int(m - n - start)) for start, n, m in zip(corner, shape, result.shape)]
    if any(widths[0]) or any(widths[axis]) or result.shape == shape or not np.array_equal(result[inside], tags):
        return None
    outside = np.ones(result.shape, bool)
    outside[inside] = False
    if at_zero is not None and (at_zero[inside].any() or not np.array_equal(at_zero[outside], result[outside])):
        return None
    values = np.moveaxis(result, axis, 0)[np.moveaxis(outside, axis, 0)].reshape(shape[axis], -1)
    if (values != values[:, :1]).any() or not np.abs(values).max() < _FIRST_TAG:
        return None
    return [width for i, width in enumerate(widths) if i not in (0, axis)], values[:, 0].astype(np.float64)
