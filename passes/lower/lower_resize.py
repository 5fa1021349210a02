from __future__ import annotations

from collections.abc import Callable
from math import ceil

import numpy as np

from onnxrep.algebra import Axis
from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.graph.size import Dim, exact_quotient
from onnxrep.graph.symbolic import symbolic_value
from onnxrep.ops.resize import Resize
from onnxrep.ops.traits import RESIZES
from onnxrep.rewrite.build import DYNAMIC, bordered, channelwise
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering
from onnxrep.targets.sizes import NOT_FOLLOWED, known_sizes

LARGEST_SCALE = 4096
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}
Filter = tuple[np.ndarray, Axis, int]  # its taps, its window, and how many edge rows it needs at each end


@lowering(RESIZES)
def lower_resize(node: Node, new: Draft) -> Tensor | None:
    """Turn a Resize or Upsample into a transposed convolution of each channel.

        before:  x -> Resize, nearest, by 2 -> y
        after:   x -> ConvTranspose 2x2 of ones, stride 2 -> y

        before:  x -> Resize, linear, by 2 -> y
        after:   x -> Split and Concat, to repeat the edges -> ConvTranspose 4x4, stride 2 -> y

    The scale must be a whole number, given as `scales` or as `sizes`. Nearest lowers where its coordinates and rounding
    repeat each pixel equally often; linear and cubic lower unless they align the corners. Shrinking by a power of two
    becomes a strided Conv.
    """
    x, resize = node.inputs[0], Resize.of(node)
    batch, channels, *scales = _scales(resize, x)
    if batch != 1 or channels != 1:
        raise Refusal("it resizes the batch or the channels")
    if set(scales) <= {1}:
        return x
    grows = min(scales) >= 1
    if not grows and max(scales) > 1:
        raise Refusal("it enlarges one axis and shrinks another")
    along = _enlarging if grows else _shrinking
    taps, axes, edges = zip(*(along(resize, size, scale) for size, scale in zip((x.shape or ())[2:], scales)))
    for axis, edge in enumerate(edges, 2):
        x = bordered(new, x, axis, edge, edge, "edge")
    return channelwise(new, x, taps, axes, "ConvTranspose" if grows else "Conv")


def _scales(resize: Resize, x: Tensor) -> list[float]:
    shape, axes, given = known_sizes(x), resize.axes, resize.scales
    if resize.sizes:
        if not resize.stretches:
            raise Refusal("it keeps the aspect ratio, and so rounds its sizes")
        if (sizes := symbolic_value(resize.sizes)) is None:
            raise Refusal(NOT_FOLLOWED)
        given = [_ratio(size, shape[axis]) for axis, size in zip(axes, sizes.flat)]
    if not given:
        raise Refusal("its scales are computed at run time")
    if len(shape) < 3 or len(given) != len(axes) or not all(1 / LARGEST_SCALE <= s <= LARGEST_SCALE for s in given):
        raise Refusal("its scales are dynamic or do not fit its input")
    return [dict(zip(axes, given)).get(axis, 1) for axis in range(len(shape))]


def _ratio(after: Dim, before: Dim) -> float:
    if isinstance(after, int) and isinstance(before, int):
        return after / before
    if not isinstance(scale := exact_quotient(after, before), int):
        raise Refusal("its scale depends on dynamic sizes")
    return scale


def _coordinates(transform: str, size: int, scale: float) -> np.ndarray:
    """Where in the input each output pixel lies."""
    at = np.arange(int(size * scale))
    if transform == "asymmetric":
        return at / scale
    if transform == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    if transform == "align_corners" or (transform == "pytorch_half_pixel" and len(at) == 1):
        return at * (size - 1) / max(len(at) - 1, 1)
    if transform in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
        return (at + 0.5) / scale - 0.5
    raise Refusal(f"no convolution has the coordinates of {transform}")


def _nearest(resize: Resize, size: int, scale: float) -> np.ndarray:
    return _ROUNDINGS[resize.rounding](_coordinates(resize.transform, size, scale)).clip(0, size - 1)


def _enlarging(resize: Resize, size: int | None, scale: float) -> Filter:
    mode, transform, rounding = resize.mode, resize.transform, resize.rounding
    if scale % 1:
        raise Refusal(f"its scale of {scale:g} is not a whole number")
    step = int(scale)
    start = _coordinates(transform, size or 64, step)[0]
    if mode == "nearest" or size == 1 or step == 1 and not start:
        for n in () if mode != "nearest" or step == 1 else [size] if size else [7, 64]:
            if (_nearest(resize, n, step) != np.arange(n * step) // step).any():
                raise Refusal(f"{transform} with {rounding} does not repeat each pixel {step} times")
        return np.ones(step), Axis(None, step, stride=step), 0
    if transform not in ("asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
        raise Refusal(f"{mode} with {transform} is not one filter at every pixel")
    if resize.antialias or (mode == "cubic" and resize.excludes_outside):
        raise Refusal("antialias and exclude_outside weigh the pixels at the edges differently")
    radius = 2 if mode == "cubic" else 1
    pad = ceil(round(2 * radius * step + start * step - 1, 6))
    distance = np.abs((np.arange(2 * pad - (2 * radius - 1) * step) - pad) / step + start + radius)
    taps = _cubic(distance, resize.cubic_coefficient) if radius == 2 else (1 - distance).clip(0)
    return taps, Axis(None, len(taps), 1, step, pad, pad), radius


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


def _shrinking(resize: Resize, size: int | None, scale: float) -> Filter:
    mode, transform = resize.mode, resize.transform
    if scale == 1:
        return np.ones(1), Axis(size), 0
    if size is None:
        raise Refusal(DYNAMIC)
    if np.log2(scale) % 1 or size * scale % 1 or mode == "cubic" or resize.antialias:
        raise Refusal("it shrinks, which lowers only for nearest or linear, by a power of two that divides the size")
    step = int(1 / scale)
    at = _nearest(resize, size, scale) if mode == "nearest" else _coordinates(transform, size, scale)
    if (np.diff(at) != step).any():
        raise Refusal(f"{mode} with {transform} is not one filter at every pixel")
    first, share = int(at[0]), at[0] % 1
    taps = np.array([1 - share, share] if share else [1.0])
    return taps, Axis(size, len(taps), 1, step, -first, first + len(taps) - step), 0
