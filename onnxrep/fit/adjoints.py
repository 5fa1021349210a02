"""The gradient of an operator's input, from those of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxrep.algebra import Axis
from onnxrep.errors import Refusal
from onnxrep.graph import Node
from onnxrep.graph.evaluate import CannotEvaluate, evaluate
from onnxrep.graph.session import open_session
from onnxrep.graph.window import window
from onnxrep.ops.linear import Linear
from onnxrep.ops.resize import Resize
from onnxrep.ops.traits import MOVING, POOLS, RESIZES, SUMS, VIEWS, WEIGHTED

Arrays = Sequence[Any]  # with None for what is omitted, or has no gradient
Shape = tuple[int, ...]
Adjoint = Callable[[np.ndarray], np.ndarray]


class Adjoints:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._sources: dict[tuple[Node, int, tuple[int, ...]], list[np.ndarray]] = {}
        self._layers: dict[tuple[Node, tuple[int, ...]], Adjoint | None] = {}

    def of(self, node: Node, place: int, inputs: Arrays, outputs: Arrays, given: Arrays) -> np.ndarray:
        """It may still have the shape that the input is broadcast to."""
        with suppress(Refusal, CannotEvaluate):
            if node.op in MOVING - VIEWS or (node.op in RESIZES and Resize.of(node).mode == "nearest" and not place):
                return self._moved(node, place, inputs, given)
            if given[0] is not None and not place and node.op in WEIGHTED:
                if (key := (node, inputs[0].shape)) not in self._layers:
                    self._layers[key] = _of_layer(Linear(node, None), inputs[0].shape, given[0].shape)
                if adjoint := self._layers[key]:
                    return adjoint(given[0])
            if given[0] is not None and (found := _computed(node, place, inputs, outputs[0], given[0])) is not None:
                return found
        return self._guessed(inputs[place], *next((y, g) for y, g in zip(outputs, given) if g is not None))

    def _moved(self, node: Node, place: int, inputs: Arrays, given: Arrays) -> np.ndarray:
        """Numbered elements, pushed through the node, show where each comes from."""
        x = inputs[place]
        if node.op == "Concat":
            axis = node.attrs["axis"]
            start = sum(each.shape[axis] for each in inputs[:place])
            return given[0].take(range(start, start + x.shape[axis]), axis)
        key = node, place, x.shape
        if key not in self._sources or not all(tensor.is_constant or not tensor.name for tensor in node.inputs[1:]):
            if x.size >= 2 ** (np.finfo(x.dtype).nmant + 1):
                raise CannotEvaluate
            numbered = [np.arange(1, x.size + 1, dtype=x.dtype).reshape(x.shape) if i == place else each
                        for i, each in enumerate(inputs)]  # fmt: skip
            self._sources[key] = [each.clip(0, x.size).astype(np.int32).ravel() for each in evaluate(node, numbered)]
        pairs = ((source, each) for source, each in zip(self._sources[key], given) if each is not None)
        total = np.sum([np.bincount(source, each.ravel(), x.size + 1) for source, each in pairs], 0)
        return total[1:].astype(np.float32).reshape(x.shape)

    def _guessed(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """For any other operator, such as a norm: noise is taken to keep its share of the signal."""
        gain = float(y.std() / x.std()) if y.size and x.std() else 1.0
        if x.shape == y.shape:
            return gradient * gain
        size = gain * float(np.sqrt(np.square(gradient).sum() / x.size))
        return self._rng.standard_normal(x.shape, np.float32) * size


def _computed(node: Node, place: int, inputs: Arrays, y: np.ndarray, gradient: np.ndarray) -> np.ndarray | None:
    op, x = node.op, inputs[place]
    if op in VIEWS or op == "Cast":
        return gradient.reshape(x.shape)
    if op in SUMS:
        return -gradient if op == "Sub" and place else gradient
    if op == "Mul":
        return gradient * inputs[1 - place]
    if op == "Div":
        return gradient / inputs[1] * -y if place else gradient / inputs[1]
    if op in ("Relu", "Clip") and not place:
        return gradient * ((x == y) & (x != 0))
    if op == "Sigmoid":
        return gradient * y * (1 - y)
    if op in ("GlobalAveragePool", "ReduceMean", "ReduceSum"):
        axes = range(2, x.ndim) if op == "GlobalAveragePool" else node.argument(1, "axes") or range(x.ndim)
        kept = [1 if axis in axes or axis - x.ndim in axes else size for axis, size in enumerate(x.shape)]
        return np.broadcast_to(gradient.reshape(kept) * (1 if op == "ReduceSum" else y.size / x.size), x.shape)
    if op == "Softmax":
        axis = node.attrs.get("axis", -1 if node.graph.opset >= 13 else 1)
        return y * (gradient - (gradient * y).sum(axis, keepdims=True))
    if op == "MatMul" and min(each.ndim for each in inputs) > 1:
        return inputs[0].swapaxes(-1, -2) @ gradient if place else gradient @ inputs[1].swapaxes(-1, -2)
    if op in POOLS:
        return _pooled(node, x, y, gradient)
    return None


def _of_layer(layer: Linear, source: Shape, result: Shape) -> Adjoint | None:
    """It reads the weights once."""
    if not (layer.has_weights and layer.is_plain):
        return None
    if layer.is_dense:
        matrix = layer.kernel()
        return lambda gradient: gradient @ matrix
    if layer.shape[:2] == (layer.groups, 1):
        return _turned(layer, source, result)
    return partial(_convolved, layer.by_groups(layer.kernel()), layer.axes, source)


def _convolved(kernel: np.ndarray, axes: Sequence[Axis], source: Shape, gradient: np.ndarray) -> np.ndarray:
    groups, outputs, _, taps = kernel.shape
    columns = kernel.reshape(groups, outputs, -1).swapaxes(1, 2) @ gradient.reshape(source[0], groups, outputs, -1)
    if taps == 1 and columns.size == prod(source):
        return columns.reshape(source)
    return _overlaid(axes, source, iter(np.moveaxis(columns.reshape(*source[:2], taps, *gradient.shape[2:]), 2, 0)))


def _turned(layer: Linear, source: Shape, result: Shape) -> Adjoint:
    """A depthwise layer with its taps reversed, on the gradient spread by the strides. numpy takes thrice as long."""
    axes, both = layer.axes, (slice(None),) * 2
    sizes = [a.before + n + a.after + a.span - 1 for a, n in zip(axes, source[2:])]
    spread = np.zeros((*source[:2], *sizes), np.float32)
    filled = (*both, *(slice(a.span - 1, a.span + (n - 1) * a.stride, a.stride) for a, n in zip(axes, result[2:])))
    inner = _inner(axes, source)
    kernel = np.flip(layer.kernel(), tuple(range(2, len(source)))).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"], group=layer.groups, dilations=[a.dilation for a in axes])],
        "adjoint",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, spread.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(kernel, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    session = open_session(model.SerializeToString(), "all", threads=1)

    def adjoint(gradient: np.ndarray) -> np.ndarray:
        spread[filled] = gradient
        return np.ascontiguousarray(session.run(None, {"x": spread})[0][inner])

    return adjoint


def _pooled(node: Node, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    axes = window(node)
    windows = list(_windows(axes, y.shape))
    if node.op == "AveragePool":
        return _overlaid(axes, x.shape, (gradient / len(windows) for _ in windows))
    padded, inner = _padded(axes, x.shape)
    padded[inner] = x
    is_open = np.ones(y.shape, bool)  # of equal values, the first takes it all

    def share(at: tuple[slice, ...]) -> np.ndarray:
        wins = is_open & (padded[at] == y)
        is_open[wins] = False
        return gradient * wins

    return _overlaid(axes, x.shape, map(share, windows))


def _padded(axes: Sequence[Axis], source: Shape) -> tuple[np.ndarray, tuple[slice, ...]]:
    """Zeros with room for a last, partial window, and the place of the source in them."""
    sizes = [a.before + n + a.after + a.stride - 1 for a, n in zip(axes, source[2:])]
    return np.zeros((*source[:2], *sizes), np.float32), _inner(axes, source)


def _inner(axes: Sequence[Axis], source: Shape) -> tuple[slice, ...]:
    return slice(None), slice(None), *(slice(a.before, a.before + n) for a, n in zip(axes, source[2:]))


def _windows(axes: Sequence[Axis], shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """For each tap, the places of the padded input that it reads."""
    for tap in product(*(range(0, axis.span, axis.dilation) for axis in axes)):
        reads = (slice(at, at + (n - 1) * a.stride + 1, a.stride) for at, a, n in zip(tap, axes, shape[2:]))
        yield slice(None), slice(None), *reads


def _overlaid(axes: Sequence[Axis], source: Shape, parts: Iterator[np.ndarray]) -> np.ndarray:
    """The sum of what each tap sends back."""
    total, inner = _padded(axes, source)
    first = next(parts)
    for at in _windows(axes, first.shape):
        total[at] += first
        first = next(parts, first)
    return np.ascontiguousarray(total[inner])
