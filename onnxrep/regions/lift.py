"""One operator with constant parameters as an affine map.

A lift gives None for a node that is not such a map, and refuses one that nearly is, so that the report can say why.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from onnxrep.algebra import Affine, Axis, Cost, diagonal, selection
from onnxrep.errors import Refusal
from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.graph.evaluate import clamped
from onnxrep.graph.window import pad_widths, rounded_up_extent, slice_windows, window
from onnxrep.ops.constants import require_constant
from onnxrep.ops.linear import Linear
from onnxrep.regions.moves.lift import lift_run
from onnxrep.regions.moves.walks import MOST_WEIGHTS
from onnxrep.regions.path import Path, identity, layout
from onnxrep.regions.pointwise import POINTWISE_OPS, foldable, operand, per_channel

WEIGHTED_OPS = frozenset({"Conv", "Gemm", "MatMul"})
OPEN_END = 2**31 - 1  # exporters write "to the end" as the largest integer of 32 or 64 bits


def channel_axes(tensor: Tensor) -> tuple[int, ...]:
    """Where a float tensor's channels may be: second, or last."""
    rank = tensor.rank or 0
    return () if rank < 2 or tensor.dtype not in FLOATS or tensor.is_constant else (1, rank - 1)[: rank - 1]


def lift(node: Node, axis: int) -> Path | None:
    """The node as a map whose output has its channels on `axis`."""
    if node.output.kept:
        raise Refusal("an earlier run kept it apart on purpose")
    if node.op in POINTWISE_OPS:
        return _pointwise(node, axis)
    if node.op == "Transpose":
        return _transpose(node, axis) or lift_run(node.output, axis)
    found = layout(node.inputs[0], axis) if node.op in _LIFTS else None
    affine = found and _LIFTS[node.op](node, axis, *found)
    if not affine:
        return lift_run(node.output, axis)
    moves = node.op not in WEIGHTED_OPS and node.op != "AveragePool"
    return Path(node.inputs[0], affine, axis, axis, Cost.copy(affine.elements_out) if moves else affine.cost, (node,))


def _pointwise(node: Node, axis: int) -> Path | None:
    form = foldable(node)
    found = form and layout(form.source, axis)
    if not form or not found:
        return None
    scale, shift, terms = (per_channel(values, axis, found[0]) for values in form[1:])
    if scale is None or shift is None or terms is None:
        return None
    affine = diagonal(*found, scale, shift, terms)
    return Path(form.source, affine, axis, axis, Cost.elementwise(affine.elements_out), (node,))


def moving_channels(rank: int, source: int, target: int) -> list[int]:
    """The permutation that moves the channels from one axis to another."""
    order = [i for i in range(rank) if i != source]
    return [*order[:target], source, *order[target:]]


def _transpose(node: Node, axis: int) -> Path | None:
    order = list(node.attrs.get("perm", ()))
    if not order or order[axis] not in (1, len(order) - 1) or order != moving_channels(len(order), order[axis], axis):
        return None
    path = identity(node.inputs[0], order[axis])
    return path and path._replace(axis_out=axis, cost=Cost.copy(path.affine.elements_out), nodes=(node,))


def _conv(node: Node, axis: int, channels: int, axes: list[Axis]) -> Affine | None:
    if axis != 1 or not (layer := Linear.of(node)):
        return None
    for tensor in filter(None, (layer.weight, layer.bias)):
        require_constant(tensor)
    windows, groups, rows = layer.axes, layer.groups, layer.shape[0]
    fits = groups > 0 and layer.shape == (rows, channels / groups, *(w.kernel for w in windows))
    if not fits or not rows or rows % groups or (layer.bias and layer.bias.shape != (rows,)):
        raise Refusal("its weights do not fit its input")
    return Affine(channels, rows, groups, windows, layer.kernel, layer.shift if layer.bias else None)


def _dense(node: Node, axis: int, channels: int, axes: list[Axis]) -> Affine | None:
    layer = Linear.of(node)
    if axis != len(axes) + 1 or not layer or not layer.is_plain or not layer.weight.is_constant:
        return None
    rows, columns = layer.shape
    if not rows or columns != channels or (layer.bias and operand(layer.bias, node.output) is None):
        return None
    if (shift := per_channel(np.atleast_2d(layer.shift()), 1, rows)) is None:
        return None
    shape = rows, columns, *[1] * len(axes)
    return Affine(channels, rows, 1, tuple(axes), lambda: layer.kernel().reshape(shape), shift.copy)


def _average_pool(node: Node, axis: int, channels: int, axes: list[Axis]) -> Affine | None:
    if axis != 1:
        return None
    windows = window(node)
    if not node.attrs.get("count_include_pad") and any(w.reads_outside() for w in windows):
        raise Refusal("the pool leaves its padding out of the average, so its weights change at the border")
    if node.attrs.get("ceil_mode") and any(
        rounded_up_extent(w, n) != w.extent(n) for w in windows for n in w.sizes(w.stride)
    ):
        raise Refusal("the pool rounds its output size up, so its last window is smaller")
    kernel = [w.kernel for w in windows]
    return Affine(channels, channels, channels, windows, lambda: np.full((channels, 1, *kernel), 1 / prod(kernel)))


def _pad(node: Node, axis: int, channels: int, axes: list[Axis]) -> Affine | None:
    widths, value = pad_widths(node, len(axes) + 2), node.argument(2, "value", 0.0)
    if widths is None or value is None or any(widths[0]):
        return None
    mode, (first, last) = node.attrs.get("mode", "constant"), widths[axis]
    rows = first + channels + last
    if rows != channels or first:
        if mode != "constant" or np.any(value) or min(first, last) < 0 or rows * channels > MOST_WEIGHTS:
            return None
    elif mode != "constant":
        raise Refusal(f"it pads in {mode} mode, and a convolution pads with zeros")
    spatial = [width for i, width in enumerate(widths) if i not in (0, axis)]
    padded = diagonal(channels, [a._replace(before=w[0], after=w[1]) for a, w in zip(axes, spatial)])
    if rows != channels:
        shape = rows, channels, *padded.kernel
        return Affine(channels, rows, 1, padded.axes, lambda: np.eye(rows, channels, -first).reshape(shape))
    return replace(padded, fill=np.full(channels, value)) if np.any(value) and padded.reads_outside() else padded


def _slice(node: Node, axis: int, channels: int, axes: list[Axis]) -> Affine | None:
    windows = slice_windows(node, len(axes) + 2)
    shape = node.inputs[0].shape
    if windows is None or shape is None:
        return None
    cuts = [_cut(size, cut) for i, (size, cut) in enumerate(zip(shape, windows)) if i != axis]
    batch, *spatial = (cut for cut in cuts if cut) if all(cuts) else (None,)
    if batch is None or not batch.is_pointwise:
        return None
    chosen = range(channels)[clamped(windows[axis], channels)]
    if chosen == range(channels):
        return diagonal(channels, spatial)
    return selection(channels, spatial, chosen) if chosen else None


def _cut(size: int | None, cut: slice) -> Axis | None:
    step = cut.step or 1
    if step < 1:
        return None
    if size is not None:
        start, stop, _ = cut.indices(size)
        return Axis(size, stride=step, before=-start, after=stop - size) if start < stop else None
    start, stop = cut.start or 0, OPEN_END if cut.stop is None else cut.stop
    if start < 0 or 0 <= stop < OPEN_END:
        return None
    return Axis(None, stride=step, before=-start, after=min(stop, 0))


def _gather(node: Node, axis: int, channels: int, axes: list[Axis]) -> Affine | None:
    if node.attrs.get("axis", 0) % (len(axes) + 2) != axis or node.inputs[1].rank != 1:
        return None
    chosen = node.argument(1, "indices")
    return selection(channels, axes, chosen) if chosen and -channels <= min(chosen) <= max(chosen) < channels else None


_LIFTS: dict[str, Callable[[Node, int, int, list[Axis]], Affine | None]] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "Gather": _gather,
    "Gemm": _dense,
    "Identity": lambda node, axis, channels, axes: diagonal(channels, axes),
    "MatMul": _dense,
    "Pad": _pad,
    "Slice": _slice,
}
LIFTED_OPS = frozenset({*_LIFTS, *POINTWISE_OPS, "Transpose", "Reshape", "SpaceToDepth"})
