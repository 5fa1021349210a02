"""The values of shape arithmetic, as arrays of named sizes, and what they come to at given sizes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxrep.graph.evaluate import CannotEvaluate, evaluate
from onnxrep.graph.ir import Node, Tensor
from onnxrep.graph.size import Dim, Size, size_at, truncated
from onnxrep.graph.traits import RESHAPES

MOST_AXES, MOST_ENTRIES = 64, 256
INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)
_MOVES = RESHAPES - {"Flatten"} | {"Gather", "Slice", "Transpose", "Identity"}
_ARITHMETIC: dict[str, Any] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": truncated}
FOLLOWED_OPS = _MOVES | {*_ARITHMETIC, "Mod", "Concat", "Cast"}


def symbolic_value(tensor: Tensor) -> np.ndarray | None:
    """A small integer tensor as an array of objects, each an `int` or a `Size`; None if it is not known."""
    if not tensor.is_constant:
        return tensor.symbolic
    value = tensor.value if tensor.dtype in INDEX_TYPES and (tensor.size or 0) <= MOST_ENTRIES else None
    return None if value is None else value.astype(object)


def as_sizes(tensor: Tensor) -> tuple[Dim | None, ...] | None:
    """What is known of a tensor that holds a shape, with None for an entry of which nothing is."""
    if tensor.shape is None or len(tensor.shape) != 1 or tensor.shape[0] is None or tensor.shape[0] > MOST_AXES:
        return None
    value = tensor.value if tensor.is_constant else tensor.symbolic
    return (None,) * tensor.shape[0] if value is None else tuple(value.tolist())


def names_at(shapes: Mapping[Tensor, Sequence[int]]) -> dict[Size, int]:
    """The values of the names, for `size_at` and `value_at`, when the graph's inputs have these shapes."""
    pairs = (pair for tensor, shape in shapes.items() for pair in zip(tensor.sizes or (), shape))
    return {size: n for size, n in pairs if isinstance(size, Size)}


def value_at(tensor: Tensor, names: Mapping[Size, int]) -> np.ndarray | None:
    """The value of a constant or of shape arithmetic; None if it needs more than these names."""
    if tensor.is_constant or tensor.symbolic is None:
        return tensor.value
    entries = [size_at(size, names) for size in tensor.symbolic.flat]
    return None if None in entries else np.array(entries, np.int64).reshape(tensor.symbolic.shape)


def follow(node: Node) -> np.ndarray | None:
    """The result of one of FOLLOWED_OPS on sizes."""
    op, carried = node.op, 1 if node.op in _MOVES else len(node.inputs)
    values: list[Any] = [*map(symbolic_value, node.inputs[:carried]), *(t.value for t in node.inputs[carried:])]
    dtype = node.attrs["to"] if op == "Cast" else node.inputs[0].dtype
    if dtype not in INDEX_TYPES or any(value is None and t.name for value, t in zip(values, node.inputs)):
        return None
    try:
        if op in _MOVES or op == "Concat":
            result = evaluate(node, values)[0]
        elif op == "Cast":
            result = values[0]
        elif np.broadcast(*values).size > MOST_ENTRIES:
            return None
        else:
            function = _ARITHMETIC.get(op) or (_remainder if node.attrs.get("fmod") else operator.mod)
            result = np.frompyfunc(function, 2, 1)(*values)
    except (CannotEvaluate, ZeroDivisionError):
        return None
    result, limit = np.asarray(result).astype(object), 2**31 if dtype == TensorProto.INT32 else 2**63
    fits = result.size <= MOST_ENTRIES and all(isinstance(n, Size) or -limit <= n < limit for n in result.flat)
    return result if fits else None


def _remainder(a: Dim, b: Dim) -> Dim:
    return a - truncated(a, b) * b
