"""The operators whose weights a fit may change, in one form: Conv, Gemm, and MatMul with its Add."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxrep.algebra import Axis
from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.graph.window import window
from onnxrep.regions import weights_of


class Weights(NamedTuple):
    kernel: np.ndarray  # [outputs, inputs / groups, *taps]
    bias: np.ndarray

    def scaled(self, scale: np.ndarray, shift: np.ndarray) -> Weights:
        kernel = self.kernel * scale.reshape(-1, *[1] * (self.kernel.ndim - 1))
        return Weights(kernel.astype(np.float32), (self.bias * scale + shift).astype(np.float32))


class Layer(NamedTuple):
    source: Tensor
    weights: Weights
    axes: tuple[Axis, ...] = ()  # a dense layer has none, and its channels come last
    groups: int = 1

    @property
    def channel_axis(self) -> int:
        return 1 if self.axes else -1


def layer_at(node: Node) -> Layer | None:
    """The layer that ends in this node, if it has stored weights and known sizes."""
    try:
        return _READERS[node.op](node) if node.op in _READERS and node.output.size else None
    except Refusal:
        return None


def _convolution(node: Node) -> Layer | None:
    weights = _weights(weights_of(node.inputs[1]), node.input(2))
    return weights and Layer(node.inputs[0], weights, window(node), node.attrs.get("group", 1))


def _gemm(node: Node) -> Layer | None:
    matrix = weights_of(node.inputs[1]) * node.attrs.get("alpha", 1.0)
    weights = _weights(matrix if node.attrs.get("transB") else matrix.T, node.input(2), node.attrs.get("beta", 1.0))
    return Layer(node.inputs[0], weights) if weights and not node.attrs.get("transA") else None


def _product_and_bias(node: Node) -> Layer | None:
    product, bias = bias_last(node)
    matmul = product.producer
    if not matmul or matmul.op != "MatMul" or matmul.inputs[1].rank != 2 or not product.sole_user:
        return None
    weights = _weights(weights_of(matmul.inputs[1]).T, bias)
    return Layer(matmul.inputs[0], weights) if weights and product.shape == node.output.shape else None


def bias_last(add: Node) -> list[Tensor]:
    return sorted(add.inputs, key=lambda tensor: tensor.is_constant)


def _weights(kernel: np.ndarray, bias: Tensor | None, beta: float = 1.0) -> Weights | None:
    values = np.atleast_1d(weights_of(bias)) * beta if bias else np.zeros(1)
    if values.size != values.shape[-1] or values.size not in (1, len(kernel)):
        return None
    return Weights(kernel.astype(np.float32), np.resize(values, len(kernel)).astype(np.float32))


_READERS = {"Conv": _convolution, "Gemm": _gemm, "Add": _product_and_bias}


def patches(layer: Layer, source: np.ndarray) -> np.ndarray:
    """A view as [batch, *output places, channels, *taps]."""
    if not layer.axes:
        return source
    axes, both = layer.axes, (slice(None),) * 2
    padded = np.zeros((*source.shape[:2], *(a.before + n + a.after for a, n in zip(axes, source.shape[2:]))), "f")
    padded[(*both, *(slice(a.before, a.before + n) for a, n in zip(axes, source.shape[2:])))] = source
    windows = sliding_window_view(padded, [a.span for a in axes], tuple(range(2, source.ndim)))
    steps = [a.stride for a in axes] + [a.dilation for a in axes]
    return np.moveaxis(windows[(*both, *(slice(None, None, n) for n in steps))], 1, len(axes) + 1)


def some_places(shape: tuple[int, ...], most: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    size = int(np.prod(shape))
    return np.unravel_index(np.arange(size) if size <= most else rng.choice(size, most, replace=False), shape)
