"""Shape arithmetic at dynamic sizes, followed by putting numbers in for them.

Only moves and products are followed, so where each number went shows what happens at every size.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
from onnx import TensorProto

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.graph.evaluate import CannotEvaluate, evaluate

PRIMES = (10_007, 10_009, 10_037, 10_039, 10_061, 10_067)
_UNRELATED = 10_069  # any dynamic size that is not known to be one of the source's
_DEEPEST = 16
_SIZE_OPS = frozenset({"Gather", "Slice", "Concat", "Unsqueeze", "Squeeze", "Reshape", "Identity", "Cast", "Mul"})
_SAMPLEWISE = frozenset({
    *("Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
    *("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "Pow", "Identity", "Softmax", "Clip", "Erf", "Gelu", "Tanh"),
    *("Relu", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish"),
})  # fmt: skip
_NOT_FOLLOWED = "the sizes that it is given are computed at run time"
Shapes = Mapping[Tensor, Sequence[int]]


def stand_in(x: Tensor, numbers: Sequence[int] = PRIMES) -> tuple[int, ...]:
    """The tensor's shape, with a number for each dynamic size."""
    if x.shape is None or len(x.shape) > len(numbers):
        raise Refusal("the shape of its input is unknown")
    return tuple(number if size is None else size for size, number in zip(x.shape, numbers))


def is_stand_in(size: int) -> bool:
    """Whether a size that was computed from PRIMES is dynamic."""
    return size > 0 and any(size % prime == 0 for prime in (*PRIMES, _UNRELATED))


def sizes_of(tensor: Tensor, shapes: Shapes, depth: int = 0) -> np.ndarray:
    """The value of shape arithmetic when these tensors have these shapes."""
    node = tensor.producer
    if (value := tensor.value) is not None:
        return value
    if node is None or depth > _DEEPEST or tensor.dtype != TensorProto.INT64:
        raise Refusal(_NOT_FOLLOWED)
    if node.op == "Shape":
        return np.array(_shape(node.inputs[0], shapes)[node.attrs.get("start") : node.attrs.get("end")], np.int64)
    if node.op not in _SIZE_OPS:
        raise Refusal(_NOT_FOLLOWED)
    return _evaluate(node, [sizes_of(each, shapes, depth + 1) for each in node.inputs])


def replay(nodes: Sequence[Node], values: np.ndarray) -> np.ndarray:
    """What a chain of operators that only move elements makes of an array."""
    shapes = {}
    for node in nodes:
        shapes[node.inputs[0]] = values.shape
        if node.op == "Squeeze" and not node.argument(1, "axes") and node.inputs[0].size is None:
            raise Refusal("a Squeeze without axes also drops a dynamic size whenever that is 1")
        if node.op == "Flatten":
            values = values.reshape(int(np.prod(values.shape[: node.attrs.get("axis", 1)])), -1)
        else:
            values = _evaluate(node, [values, *(sizes_of(each, shapes) for each in node.inputs[1:] if each.name)])
    return values


def shapes_around(nodes: Sequence[Node]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Before and after a chain of reshapes, with PRIMES for what is dynamic."""
    before = stand_in(nodes[0].inputs[0])
    if prod(size or 1 for size in before) > np.iinfo(np.intp).max:
        raise Refusal("its input has too many elements or dynamic sizes to follow")
    return before, replay(nodes, np.broadcast_to(np.int8(0), before)).shape


def chain_into(node: Node, ops: Sequence[str], longest: int = 8) -> list[Node]:
    """The node, after those of these kinds that lead straight to it."""
    chain = [node]
    while len(chain) < longest and (earlier := chain[0].inputs[0].producer) and earlier.op in ops:
        chain.insert(0, earlier)
    return chain


def _evaluate(node: Node, values: Sequence[np.ndarray]) -> np.ndarray:
    try:
        return evaluate(node, values)[0]
    except CannotEvaluate:
        raise Refusal("it does not fit every value of the dynamic sizes") from None


def _shape(tensor: Tensor, shapes: Shapes) -> Sequence[int]:
    if tensor in shapes:
        return shapes[tensor]
    if not tensor.shape:
        raise Refusal(_NOT_FOLLOWED)
    origin = _batch_origin(tensor)
    batch = next((shape[0] for known, shape in shapes.items() if _batch_origin(known) is origin), _UNRELATED)
    return [tensor.shape[0] or batch, *(size or _UNRELATED for size in tensor.shape[1:])]


def _batch_origin(tensor: Tensor) -> Tensor:
    """The earliest tensor whose first size is certainly this one's."""
    while (node := tensor.producer) and _is_samplewise(node):
        sources = [x for x in node.inputs if x.shape and x.shape[0] is None]
        if not sources or (len(node.inputs) > 1 and node.op != "Reshape" and sources[0].rank != tensor.rank):
            break
        tensor = sources[0]
    return tensor


def _is_samplewise(node: Node) -> bool:
    if node.op in ("Concat", "Split"):
        return node.attrs.get("axis", 0) % (node.output.rank or 1) != 0
    if node.op == "Flatten":
        return node.attrs.get("axis", 1) == 1
    if node.op == "Reshape":
        return (node.argument(1, "shape") or [None])[0] == 0
    if node.op in ("Gemm", "MatMul"):
        return not node.attrs.get("transA") and node.inputs[1].is_constant and node.inputs[1].rank == 2
    return node.op in _SAMPLEWISE
