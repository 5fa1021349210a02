"""The values of shape arithmetic, as arrays of named sizes, and what they come to at given sizes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxrep.graph.evaluate import CannotEvaluate, evaluate
from onnxrep.graph.ir import Node, Tensor
from onnxrep.graph.size import Dim, Size, lowest, product, size_at, truncated
from onnxrep.graph.traits import RESHAPES

MOST_AXES, MOST_ENTRIES = 64, 256
INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)
_MOVES = RESHAPES - {"Flatten"} | {"Gather", "Slice", "Transpose", "Identity"}
_ARITHMETIC: dict[str, Any] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": truncated}
_WIDE_FLOATS, _MOST_FLOAT_STEPS = (TensorProto.FLOAT, TensorProto.DOUBLE), 5
FOLLOWED_OPS = _MOVES | {*_ARITHMETIC, "Mod", "Concat", "Cast", "Equal", "Where", "ReduceProd"}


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


def result_type(node: Node) -> int:
    if node.op in ("Cast", "Equal"):
        return node.attrs.get("to", TensorProto.BOOL)
    return node.inputs[node.op == "Where"].dtype


def follow(node: Node) -> np.ndarray | None:
    """The result of one of FOLLOWED_OPS on sizes."""
    op, dtype = node.op, result_type(node)
    if dtype not in INDEX_TYPES and op != "Equal":
        return None
    if op == "Cast" and node.inputs[0].dtype in _WIDE_FLOATS:
        fraction = _as_fraction(node.inputs[0], _MOST_FLOAT_STEPS)
        return None if fraction is None else np.asarray(np.frompyfunc(truncated, 2, 1)(*fraction), object)
    carried = range(1) if op in _MOVES or op == "ReduceProd" else range(op == "Where", len(node.inputs))
    values: list[Any] = [symbolic_value(t) if i in carried else t.value for i, t in enumerate(node.inputs)]
    if any(value is None and t.name for value, t in zip(values, node.inputs)):
        return None
    try:
        if op in _MOVES or op == "Concat":
            result = evaluate(node, values)[0]
        elif op == "Cast":
            result = values[0]
        elif op == "ReduceProd":
            if values[0].ndim != 1 or node.attrs.get("noop_with_empty_axes"):
                return None
            result = np.array(product(values[0]), object).reshape([1] * node.attrs.get("keepdims", 1))
        elif np.broadcast(*values).size > MOST_ENTRIES:
            return None
        elif op == "Where":
            result = np.where(*values)
        else:
            other = _is_equal if op == "Equal" else _remainder if node.attrs.get("fmod") else operator.mod
            function = _ARITHMETIC.get(op, other)
            result = np.frompyfunc(function, 2, 1)(*values)
    except (CannotEvaluate, ZeroDivisionError):
        return None
    result, limit = np.asarray(result).astype(object), 2**31 if dtype == TensorProto.INT32 else 2**63
    fits = result.size <= MOST_ENTRIES and all(isinstance(n, Size) or -limit <= n < limit for n in result.flat)
    return result if fits else None


def _remainder(a: Dim, b: Dim) -> Dim:
    return a - truncated(a, b) * b


def _is_equal(a: Dim, b: Dim) -> bool:
    if a != b and max(lowest(a - b), lowest(b - a)) < 1:
        raise CannotEvaluate
    return a == b


def _as_fraction(tensor: Tensor, steps: int) -> tuple[np.ndarray, int] | None:
    """Sides that were cast to floats and scaled, as numerators over a power of two.

    Such factors round nothing. A product of sides is not followed, as it may outgrow fp32's 24 bits.
    """
    node = tensor.producer
    if node is None or not steps or tensor.dtype not in _WIDE_FLOATS:
        return None
    if node.op == "Cast" and (sizes := node.inputs[0].symbolic) is not None:
        are_sides = all(len(n.key[-1][0]) == 1 if isinstance(n, Size) else abs(n) < 2**16 for n in sizes.flat)
        return (sizes, 1) if are_sides else None
    if node.op not in ("Cast", "Floor", "Mul", "Div"):
        return None
    source, *rest = node.inputs[::-1] if node.op == "Mul" and node.inputs[0].is_constant else node.inputs
    if (inner := _as_fraction(source, steps - 1)) is None or node.op == "Cast":
        return inner
    if node.op == "Floor":
        return np.asarray(inner[0] // inner[1], object), 1
    factors = rest[0].value if (rest[0].size or 0) <= MOST_AXES else None
    if factors is None or not ((factors >= 1 / 64) & (factors <= 64)).all() or (factors * 64 % 1).any():
        return None
    times = factors.astype(float) * 64 if node.op == "Mul" else 64 / factors.astype(float)
    if (times % 1).any():
        return None
    return np.asarray(inner[0] * times.astype(np.int64).astype(object), object), inner[1] * 64
