"""Where channels may be dead, from a glimpse of each weight. An ordinary model costs no more than this search."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from weakref import WeakKeyDictionary

import numpy as np

from onnxrep.graph import FLOATS, Graph, Node, Tensor
from onnxrep.graph.storage import CHUNK_BYTES, NUMPY_TYPES, Extent, File
from onnxrep.ops.traits import CONVOLUTIONS, WEIGHTED

Place = tuple[Tensor, int]  # a tensor and the axis of its channels
_WORTH_A_SEEK = 8192  # bytes
_GLIMPSED: WeakKeyDictionary[Extent, bool] = WeakKeyDictionary()


def suspects(graph: Graph) -> Iterator[Place]:
    """Tensors beside a weight with a slice of zeros, and those of which a part is cut off unread."""
    for node in graph.nodes:
        if node.dead or node.output.is_constant:
            continue
        if node.op in WEIGHTED:
            if _may_have_zero_slice(node.inputs[1]):
                axis = 1 if node.op in CONVOLUTIONS else -1
                yield from (
                    (x, axis % x.rank) for x in (node.inputs[0], node.output) if x.rank and _can_narrow(x, axis)
                )
        elif node.op in ("BatchNormalization", "InstanceNormalization", "Mul"):
            yield from _zero_gains(node)
        elif node.op == "Split" and not all(x.users or x.pins for x in node.outputs) and node.output.rank:
            yield node.inputs[0], node.attrs.get("axis", 0) % node.output.rank
        elif node.op == "Slice":
            yield from _unread_parts(node)


def _can_narrow(tensor: Tensor, axis: int) -> bool:
    """Not so the bins of a YOLO's box distribution, of which the first has the weight zero."""
    producer, shape = tensor.producer, tensor.shape or ()
    if producer and producer.op == "Transpose":
        producer = producer.inputs[0].producer
    return len(shape) > 1 and shape[axis] != 1 and producer is not None and producer.op != "Softmax"


def _zero_gains(node: Node) -> Iterator[Place]:
    for gain in node.inputs[:2]:
        shape, rank = gain.shape or (), node.output.rank
        is_vector = gain.data is not None and gain.dtype in FLOATS and gain.size in shape and gain.size != 1
        if is_vector and rank and (values := gain.value) is not None and not values.all():
            yield node.output, shape.index(gain.size) + rank - len(shape) if node.op == "Mul" else 1


def _unread_parts(node: Node) -> Iterator[Place]:
    source = node.inputs[0]
    if source.dtype in FLOATS and not source.pins and all(user.op == "Slice" for user in source.users):
        for axis, (whole, part) in enumerate(zip(source.shape or (), node.output.shape or ())):
            if whole and part and sum((u.output.shape or source.shape or ())[axis] or 0 for u in source.users) < whole:
                yield source, axis


def _may_have_zero_slice(weight: Tensor) -> bool:
    """Such a slice along one of the first two axes crosses every slice along the other."""
    data = weight.data
    if data is None or weight.dtype not in FLOATS or (weight.rank or 0) < 2 or not weight.size:
        return False
    rows, columns, *taps = (size or 0 for size in weight.shape or ())
    if not isinstance(data, Extent):
        values = np.asarray(weight.value).reshape(rows, columns, -1)
        return _has_zeros(values[0]) or _has_zeros(values[:, 0])
    if data not in _GLIMPSED:
        _GLIMPSED[data] = any(map(_has_zeros, _crossing(data, NUMPY_TYPES[weight.dtype], rows, columns, prod(taps))))
    return _GLIMPSED[data]


def _crossing(data: Extent, kind: np.dtype, rows: int, columns: int, taps: int) -> Iterator[np.ndarray]:
    """The last row, whose reading also shows that the file is whole, and the start of every row."""
    length = data.length // rows
    yield data.read(data.length - length, length).view(kind).reshape(columns, taps)
    if length > _WORTH_A_SEEK:
        file, starts = File(open(data.file, "rb")) if isinstance(data.file, str) else data.file, bytearray()  # noqa: SIM115
        with file.lock:
            for offset in range(data.offset, data.offset + data.length, length):
                file.stream.seek(offset)
                starts += file.stream.read(length // columns)
        yield np.frombuffer(starts, kind).reshape(rows, taps)
        return
    step = CHUNK_BYTES // 4 // length * length
    for start in range(0, data.length, step):
        yield data.read(start, min(step, data.length - start)).view(kind).reshape(-1, columns, taps)[:, 0]


def _has_zeros(slices: np.ndarray) -> bool:
    return not (slices[:, 0].all() or slices.any(axis=1).all())
