"""Drafting the few layers that lowerings are made of."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod

import numpy as np

from onnxrep.algebra import Affine, Axis
from onnxrep.errors import Refusal
from onnxrep.graph import Kept, Tensor
from onnxrep.rewrite.context import Draft

MOST_WEIGHTS = 1 << 27
MOST_BORDER_ROWS = 4096
DYNAMIC = "that needs sizes which are dynamic"


def zeros(*shape: int) -> np.ndarray:
    """For new weights."""
    if prod(shape) > MOST_WEIGHTS:
        raise Refusal(f"a layer to replace it would have {prod(shape):,} weights")
    return np.zeros(shape)


def convolution(
    new: Draft,
    x: Tensor,
    weight: np.ndarray,
    bias: Tensor | np.ndarray | None,
    axes: Sequence[Axis],
    groups: int = 1,
    op: str = "Conv",
    name: str = "",
    dilates: bool = True,
) -> Tensor:
    """A Conv or ConvTranspose that pads both ends alike. Taps of zero make up for padding that is unequal or crops."""
    places, even = [], []
    for axis in map(_least_uneven, axes) if op == "Conv" else axes:
        pad = max(axis.before, axis.after, 0)
        lead, trail = pad - axis.before, pad - axis.after
        dilation = (gcd(axis.spacing, lead, trail) or 1) if op == "Conv" and dilates else 1
        places.append(slice(lead // dilation, (lead + axis.span - 1) // dilation + 1, axis.spacing // dilation or 1))
        even.append(Axis(None, (lead + axis.span - 1 + trail) // dilation + 1, dilation, axis.stride, pad, pad))
    widened = zeros(*weight.shape[:2], *(axis.kernel for axis in even))
    widened[(slice(None), slice(None), *places)] = weight
    return new.op(
        op,
        x,
        widened,
        bias,
        name=name,
        kernel_shape=[axis.kernel for axis in even],
        dilations=[axis.dilation for axis in even],
        strides=[axis.stride for axis in even],
        pads=[axis.before for axis in even] * 2,
        group=groups,
    )


def _least_uneven(axis: Axis) -> Axis:
    """Within a stride, the padding at the far end may change without effect."""
    if axis.size and axis.extent(axis.size) == 1:  # a Slice may state any step that leaps past the end
        axis = axis._replace(stride=min(axis.stride, axis.size + abs(axis.before) + abs(axis.after)))
    unread = [(size + axis.before + axis.after - axis.span) % axis.stride for size in axis.sizes(axis.stride)]
    least, most = axis.after - min(unread), axis.after + axis.stride - 1 - max(unread)
    return axis._replace(after=min(max(axis.before, 0, least), most))


def layer_of(new: Draft, x: Tensor, affine: Affine, name: str = "") -> Tensor:
    """A map as one Conv, or as a Gemm if it has no spatial axes."""
    if affine.fill is not None:
        raise Refusal("it pads with a value other than zero, which a convolution cannot")
    zeros(affine.channels_out, affine.channels_in // affine.groups, *affine.kernel)
    weight = affine.weight().astype(np.float64)
    if affine.axes:
        bias = affine.bias if affine.bias.any() else None
        return convolution(new, x, weight, bias, affine.axes, affine.groups, name=name)
    return new.op("Gemm", x, regrouped(weight, affine.groups, 1), affine.bias, name=name, transB=1)


def regrouped(weight: np.ndarray, groups: int, fewer: int) -> np.ndarray:
    """The weight of a Conv or ConvTranspose for fewer groups, with zeros between the old ones."""
    joined, rows, (columns, *kernel) = groups // fewer, len(weight) // groups, weight.shape[1:]
    blocks, each = zeros(fewer, joined, rows, joined, columns, *kernel), np.arange(joined)
    blocks[:, each, :, each] = weight.reshape(fewer, joined, rows, columns, *kernel).swapaxes(0, 1)
    return blocks.reshape(len(weight), joined * columns, *kernel)


def channelwise(new: Draft, x: Tensor, taps: Sequence[np.ndarray], axes: Sequence[Axis], op: str = "Conv") -> Tensor:
    """The same filter on each channel, given by its taps along each axis."""
    channels = (x.shape or ())[1]
    if channels is None:
        raise Refusal("its number of channels is dynamic")
    kernel = zeros(channels, 1, *map(len, taps)) + prod(np.ix_(*taps))
    return convolution(new, x, kernel, None, axes, channels, op)


def repeated(new: Draft, x: Tensor, repeats: Sequence[int]) -> Tensor:
    """Each pixel, that many times along each spatial axis."""
    if set(repeats) == {1}:
        return x
    axes = [Axis(None, count, stride=count) for count in repeats]
    return channelwise(new, x, [np.ones(count) for count in repeats], axes, "ConvTranspose")


def reshaped(new: Draft, x: Tensor, sizes: Sequence[int | None]) -> Tensor:
    """With these sizes after the batch."""
    if len(sizes) == 1 and new.context.target.constraints("Flatten") is not None:
        return x if x.rank == 2 else new.op("Flatten", x, axis=1)
    if x.shape and tuple(sizes) == x.shape[1:] and sizes.count(None) < 2:
        return x
    if sizes.count(None) > 1:
        raise Refusal(DYNAMIC)
    return new.op("Reshape", x, np.array([0, *(size or -1 for size in sizes)], np.int64))


def bordered(new: Draft, x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Padded with its own rows, in edge, reflect or wrap mode, by a Split and a Concat."""
    size = (x.shape or ())[axis]
    if not before and not after:
        return x
    if size is None:
        raise Refusal(DYNAMIC)
    if before + after > MOST_BORDER_ROWS:
        raise Refusal(f"a Concat to replace it would join {before + after:,} rows")
    front, back = ([_row(at, size, mode) for at in side] for side in (range(-before, 0), range(size, size + after)))
    cuts = sorted({0, size, *front, *back, *(row + 1 for row in (*front, *back))})
    parts = dict(zip(cuts, new.split(x, np.diff(cuts).tolist(), axis)))
    return new.op("Concat", *(parts[row] for row in (*front, *parts, *back)), axis=axis)


def _row(at: int, size: int, mode: str) -> int:
    """The row that a place outside the image repeats."""
    if mode == "edge" or size == 1:
        return min(max(at, 0), size - 1)
    return at % size if mode == "wrap" else min(at % (2 * size - 2), -at % (2 * size - 2))


def reduced(new: Draft, op: str, x: Tensor, axes: Sequence[int], keepdims: int = 1) -> Tensor:
    if new.opset < (13 if op == "ReduceSum" else 18):
        return new.op(op, x, axes=list(axes), keepdims=keepdims)
    return new.op(op, x, np.array(axes, np.int64), keepdims=keepdims)


def sealed(total: Tensor) -> Tensor:
    """A sum whose terms cancel. A small shift after it must not be folded into one of them, where it would be lost."""
    total.kept = Kept.CANCELS
    return total


def scaled(new: Draft, x: Tensor, scale: np.ndarray | float = 1.0, shift: np.ndarray | float = 0.0) -> Tensor:
    for op, values, neutral in (("Mul", scale, 1), ("Add", shift, 0)):
        if np.any(values != neutral):
            x = new.op(op, x, np.asarray(values, np.float64))
    return x


def power(new: Draft, x: Tensor, exponent: float) -> Tensor:
    return new.op("Pow", x, np.array(exponent, np.float64))
