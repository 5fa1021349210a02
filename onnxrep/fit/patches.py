"""The rows of a layer's regression: the patches of its input at some of its places, and their moments."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxrep.algebra import Axis
from onnxrep.ops.linear import Linear

Places = tuple[np.ndarray, ...]  # in a layer's result, along each axis but that of its channels
TELLING = 256  # places of a tensor, from each feed
EVEN_SHARE = 0.5  # of the mean weight, which every place has


def some_places(shape: tuple[int, ...], most: int, rng: np.random.Generator) -> Places:
    size = int(np.prod(shape))
    return np.unravel_index(np.arange(size) if size <= most else np.sort(rng.choice(size, most, replace=False)), shape)


def telling_places(weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Flat indices, drawn by how much the outputs depend on each place; and the chance that each had."""
    if len(weights) <= TELLING:
        return np.arange(len(weights)), np.full(len(weights), 1 / len(weights))
    chances = weights.astype(float) + EVEN_SHARE * weights.mean(dtype=float) + 1e-60
    chosen = rng.choice(len(weights), TELLING, p=(chances := chances / chances.sum()))
    return chosen, chances[chosen]


def places_of(layer: Linear, source: np.ndarray) -> tuple[int, ...]:
    """The shape of its result, without the channels."""
    if not layer.axes:
        return source.shape[:-1] or (1,)
    sides = ((n + a.before + a.after - a.span) // a.stride + 1 for a, n in zip(layer.axes, source.shape[2:]))
    return len(source), *sides


def patches(axes: Sequence[Axis], source: np.ndarray, places: Places) -> np.ndarray:
    """As [channels * taps, places]."""
    if not axes:
        return np.atleast_2d(source)[places].T.astype(np.float32)
    index, is_inside = places[0][None], np.ones((1, len(places[0])), bool)
    for axis, at, side in zip(axes, places[1:], source.shape[2:]):
        read = np.arange(0, axis.span, axis.dilation)[:, None] + (at * axis.stride - axis.before)
        index = (index[:, None] * side + read).reshape(-1, len(at))
        is_inside = (is_inside[:, None] & (read >= 0) & (read < side)).reshape(index.shape)
    found = source.swapaxes(0, 1).reshape(source.shape[1], -1).take(index, 1, mode="clip")
    if not is_inside.all():
        found *= is_inside
    return found.reshape(-1, index.shape[1]).astype(np.float32, copy=False)


class Moments:
    """The mean and the covariance of columns that come in parts, each as [blocks, width, columns]."""

    AT_ONCE = 1024  # columns, for a product at full speed

    def __init__(self) -> None:
        self.count, self._waiting = 0, list[np.ndarray]()
        self._centre = self._sums = self._products = np.zeros(1, np.float32)

    def add(self, columns: np.ndarray) -> None:
        self._waiting.append(columns)
        if sum(each.shape[2] for each in self._waiting) >= self.AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            columns, self._waiting = np.concatenate(self._waiting, 2), []
            self._centre = self._centre if self.count else columns.mean(2, keepdims=True)  # keeps float32 accurate
            columns -= self._centre
            self.count, self._sums = self.count + columns.shape[2], self._sums + columns.sum(2, keepdims=True)
            self._products = self._products + columns @ columns.swapaxes(1, 2)

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """As [blocks, width] and [blocks, width, width]."""
        self._flush()
        offset = self._sums.astype(np.float64) / self.count
        return (self._centre + offset)[..., 0], self._products / np.float64(self.count) - offset * offset.swapaxes(1, 2)
