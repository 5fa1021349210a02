"""Operators that only scale and shift."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxrep.algebra.rounding import widest_ratio
from onnxrep.errors import Refusal
from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.ops.constants import weights_of
from onnxrep.regions.idioms import ends_an_idiom
from onnxrep.regions.path import epsilon

POINTWISE_OPS = frozenset({"BatchNormalization", "Mul", "Div", "Add", "Sub", "Neg"})
DEFAULT_EPSILON = float(np.float32(1e-5))


class Pointwise(NamedTuple):
    """`source * scale + shift`. The arrays have the source's rank, and vary along one axis at most."""

    source: Tensor
    scale: np.ndarray
    shift: np.ndarray
    shift_terms: np.ndarray


def per_channel(values: np.ndarray, axis: int, channels: int) -> np.ndarray | None:
    """A broadcast operand as one value for each channel, or None if it varies along another axis."""
    if values.size == 1:
        return np.full(channels, values.item(), np.float64)
    return values.reshape(-1).astype(np.float64) if values.size == values.shape[axis] == channels else None


def operand(constant: Tensor, source: Tensor) -> np.ndarray | None:
    """A constant at the rank of `source`, if it varies along one axis at most and does not enlarge `source`."""
    own, shape = constant.shape, source.shape
    if not constant.is_constant or own is None or shape is None or len(own) > len(shape):
        return None
    own = (1,) * (len(shape) - len(own)) + own
    varying = [(n, m) for n, m in zip(own, shape) if n != 1]
    if len(varying) > 1 or any(n != m for n, m in varying):
        return None
    return weights_of(constant).astype(np.float64).reshape(own)  # type: ignore[arg-type]


def foldable(node: Node) -> Pointwise | None:
    """The node as a scale and a shift, unless a compiler needs it where it is."""
    form = None if node.output.kept or ends_an_idiom(node) else scale_and_shift(node)
    if form and node.op == "BatchNormalization" and mean_dwarfs_spread(node, form):
        raise Refusal("its mean is so far above its spread that one shift would round the signal away")
    return form


def mean_dwarfs_spread(norm: Node, form: Pointwise) -> bool:
    """A dead channel has no spread, and no signal to lose either."""
    gamma, beta, mean, variance = (np.abs(weights_of(tensor), dtype=np.float64) for tensor in norm.inputs[1:])
    ratio = widest_ratio(epsilon(form.source))
    is_live = (variance > norm.attrs.get("epsilon", DEFAULT_EPSILON)) | (mean > ratio)
    return bool((is_live & (mean * np.abs(form.scale.ravel()) > ratio * (gamma + beta).max(initial=0))).any())


def scale_and_shift(node: Node) -> Pointwise | None:
    if node.op not in POINTWISE_OPS or node.output.dtype not in FLOATS:
        return None
    if node.op == "BatchNormalization":
        return _norm(node)
    flipped = node.inputs[0].is_constant
    source = node.inputs[-1 if flipped else 0]
    if source.shape is None or source.is_constant or (flipped and node.op == "Div"):
        return None
    one = np.ones((1,) * len(source.shape))
    if node.op == "Neg":
        return Pointwise(source, -one, 0 * one, 0 * one)
    values = operand(node.inputs[0 if flipped else 1], source)
    if values is None:
        return None
    if node.op in ("Mul", "Div"):
        return Pointwise(source, values if node.op == "Mul" else 1 / values, 0 * one, 0 * one)
    if node.op == "Add":
        return Pointwise(source, one, values, np.abs(values))
    return Pointwise(source, -one if flipped else one, values if flipped else -values, np.abs(values))


def _norm(node: Node) -> Pointwise | None:
    source = node.inputs[0]
    in_training = len(node.outputs) > 1 or node.attrs.get("training_mode")
    if in_training or not node.attrs.get("spatial", 1) or source.shape is None or len(source.shape) < 2:
        return None
    gamma, beta, mean, variance = (weights_of(tensor).astype(np.float64) for tensor in node.inputs[1:])
    if not gamma.shape == beta.shape == mean.shape == variance.shape == (source.shape[1] or gamma.size,):
        return None
    scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", DEFAULT_EPSILON))
    offset, shape = mean * scale, (1, -1) + (1,) * (len(source.shape) - 2)
    terms = np.abs(beta) + np.abs(offset)
    return Pointwise(source, scale.reshape(shape), (beta - offset).reshape(shape), terms.reshape(shape))
