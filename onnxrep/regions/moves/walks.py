"""A layout along the axes of its source, which shows a crop, a choice of channels or a move between space and depth."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from onnxrep.algebra import Affine, Axis
from onnxrep.graph.size import Dim, Sizes, lowest
from onnxrep.regions.moves.layout import Layout, Loop, NotStrided, quotient, strides_of

MOST_WEIGHTS = 1 << 24  # of a map that only picks


class Walk(NamedTuple):
    """A loop that stays on one axis of the source. With a step of 0 it repeats."""

    times: Dim
    axis: int
    step: int


def walks_of(layout: Layout) -> tuple[list[int], list[list[Walk]]] | None:
    """The place of the first element in the source, and the walks that make up each axis."""
    try:
        origin = _place(layout.offset, layout.source)
        axes = [[walk for loop in axis for walk in along_source(loop, layout.source)] for axis in layout.axes()]
    except NotStrided:
        return None
    for axis, (start, size) in enumerate(zip(origin, layout.source)):
        own = [walk for walks in axes for walk in walks if walk.axis == axis]
        first = start + sum((walk.times - 1) * walk.step for walk in own if walk.step < 0)
        last = start + sum((walk.times - 1) * walk.step for walk in own if walk.step > 0)
        if lowest(first) < 0 or lowest(size - 1 - last, least=1) < 0:
            return None
    return origin, axes


def along_source(loop: Loop, sizes: Sizes) -> list[Walk]:
    """A loop, cut wherever it passes from one axis of the source to the next."""
    if loop.stride == 0:
        return [Walk(loop.times, -1, 0)]
    for axis, (size, stride) in enumerate(zip(sizes, strides_of(sizes))):
        if size != 1 and isinstance(step := quotient(loop.stride, stride), int):
            room = quotient(size, abs(step))
            rounds = None if room is None or room == 1 else quotient(loop.times, room)
            if room is None or rounds is None or rounds == 1:
                return [Walk(loop.times, axis, step)]
            return [*along_source(Loop(rounds, loop.stride * room), sizes), Walk(room, axis, step)]
    raise NotStrided


@lru_cache(1024)  # a network repeats its blocks
def as_picks(layout: Layout, axis: int) -> Affine | None:
    """As a convolution of ones and zeros: each channel of the result is one place in a window of the source."""
    source, sizes = layout.source, layout.sizes
    if len(source) != len(sizes) or not (found := _within_samples(layout, axis)):
        return None
    (origin, axes), channels, rows = found, source[axis], sizes[axis]
    if not isinstance(channels, int) or not isinstance(rows, int) or rows * channels > MOST_WEIGHTS:
        return None
    spatial = [i for i in range(1, len(source)) if i != axis]
    places = [origin[i] + _steps(axes[axis], i) for i in (axis, *spatial)]
    windows = [_window(source[i], i, axes[i], int(place.max()) + 1) for i, place in zip(spatial, places[1:])]
    shape = rows, channels, *(window.kernel for window in windows if window)
    if None in windows or prod(shape) > MOST_WEIGHTS:
        return None

    def weight() -> np.ndarray:
        ones = np.zeros(shape, np.float32)
        ones[(np.arange(rows), *places)] = 1
        return ones

    return Affine(channels, rows, 1, tuple(window for window in windows if window), weight)


def as_spread(layout: Layout) -> np.ndarray | None:
    """For a move of depth to space, or repeated pixels: the source channel of each [channel, *place in a block]."""
    source = layout.source
    if len(source) != len(layout.sizes) or not (found := _within_samples(layout, 1)) or any(found[0][2:]):
        return None
    origin, axes = found
    blocks = [axes[1]]
    for axis, size in enumerate(source[2:], 2):
        pixels = [] if size == 1 else [Walk(size, axis, 1)]
        if axes[axis][: len(pixels)] != pixels:
            return None
        blocks.append(axes[axis][len(pixels) :])
    walks = [walk for block in blocks for walk in block]
    counts = [walk.times for walk in walks if isinstance(walk.times, int) and walk.axis <= 1]
    if len(counts) < len(walks) or prod(counts) > MOST_WEIGHTS:
        return None
    return origin[1] + sum(np.ix_(*(_steps(block, 1) for block in blocks)), np.zeros((), np.int64))


def _within_samples(layout: Layout, axis: int) -> tuple[list[int], list[list[Walk]]] | None:
    """The walks, if the batch stays as it is and the channels are fixed."""
    batch = layout.source[0]
    if layout.sizes[0] != batch or not (found := walks_of(layout)):
        return None
    first, *others = found[1]
    if first != ([] if batch == 1 else [Walk(batch, 0, 1)]) or any(w.axis == 0 for walks in others for w in walks):
        return None
    return found if all(isinstance(walk.times, int) for walk in found[1][axis]) else None


def _window(size: Dim, axis: int, walks: Sequence[Walk], kernel: int) -> Axis | None:
    times, own, step = walks[0] if walks else (1, axis, kernel)
    if len(walks) > 1 or own != axis or step < 1:
        return None
    if isinstance(size, int) and isinstance(times, int):
        unread = size - (times - 1) * step - kernel
        return Axis(size, kernel, 1, step, 0, -unread if unread >= step else 0)
    return Axis(None, kernel, 1, step, multiple=step) if times * step == size and kernel <= step else None


def _steps(walks: Sequence[Walk], axis: int) -> np.ndarray:
    """How far along one axis of the source each element of these walks lies."""
    total = np.zeros(1, np.int64)
    for times, own, step in walks:
        assert isinstance(times, int)
        total = np.add.outer(total, np.arange(times) * (step if own == axis else 0)).ravel()
    return total


def _place(offset: Dim, sizes: Sizes) -> list[int]:
    place = []
    for stride in strides_of(sizes):
        index = offset // stride if isinstance(offset, int) and isinstance(stride, int) else quotient(offset, stride)
        place.append(index if isinstance(index, int) else 0)
        offset -= place[-1] * stride
    if offset != 0:
        raise NotStrided
    return place
