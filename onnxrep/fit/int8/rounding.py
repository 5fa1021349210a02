"""Putting a kernel on the quantizer's grid, so that each weight's error is made up for by those not yet rounded."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

import numpy as np
from onnx import TensorProto

from onnxrep.fit.int8.quantizer import Grid, layers_of
from onnxrep.fit.patches import patches, some_places
from onnxrep.fit.weights import Weights, free_weights
from onnxrep.graph import Model, snapshot
from onnxrep.ops.linear import Linear
from onnxrep.progress import track
from onnxrep.runtime.feeds import Feed
from onnxrep.runtime.runner import Runner
from onnxrep.targets.quantizer import Quantizer

WIDEST_BLOCK = 1200  # weights of one output that make up for each other
ROWS, ROWS_AT_ONCE = 12_000, 1024
DAMPING, DAMPING_PER_SCARCITY = 0.002, 0.2  # the second is times the block's width over the rows
_COLUMNS_AT_ONCE = 64


class Moments:
    """The mean and the covariance of a layer's patches, in blocks: those of a group, or of some of its channels."""

    def __init__(self, layer: Linear, feeds: int) -> None:
        _, channels, *taps = layer.shape
        fitting = (n for n in range(channels, 0, -1) if not channels % n and n * prod(taps) <= WIDEST_BLOCK)
        self.layer, self.width = layer, next(fitting, 1) * prod(taps)
        self._each, self._rng = -(-ROWS // feeds), np.random.default_rng(0)
        self._waiting: list[np.ndarray] = []
        self._centre = np.zeros(1)  # keeps float32 sums accurate
        self.count, self._sums, self._products = 0, np.zeros(1), np.zeros(1, np.float32)

    def add(self, source: np.ndarray) -> None:
        view = patches(self.layer, source)[None]
        places = view.shape[: view.ndim - 1 - len(self.layer.axes)]
        rows = view[some_places(places, self._each, self._rng)]
        self._waiting.append(rows.reshape(len(rows), -1, self.width).astype(np.float32))
        if sum(map(len, self._waiting)) >= ROWS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            self._centre = self._centre if self.count else rows.mean(0)
            blocks = np.ascontiguousarray((rows - self._centre).transpose(1, 0, 2))
            self.count, self._sums = self.count + len(rows), self._sums + blocks.sum(1)
            self._products = self._products + blocks.transpose(0, 2, 1) @ blocks

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """As [blocks, width] and [blocks, width, width]."""
        self._flush()
        offset = self._sums / self.count
        return self._centre + offset, self._products / self.count - offset[:, :, None] * offset[:, None]


def rounded_weights(model: Model, quantizer: Quantizer, feeds: Iterable[Feed], count: int) -> dict[str, Weights]:
    """For each float32 layer that a fit may change, by the name of its output."""
    layers = [layer for layer in layers_of(model.graph) if layer.weight.dtype == TensorProto.FLOAT]
    free = {layer: weights for layer in layers if (weights := free_weights(layer))}
    moments = [Moments(layer, count) for layer in free]
    runner = Runner(snapshot(model), [layer.source.name for layer in free if layer.source.producer], optimization="all")
    for feed in track(feeds, "Measuring the layers' inputs", count):
        values = {**feed, **runner(feed)}
        for each in moments:
            each.add(values[each.layer.source.name])
    return {
        each.layer.output.name: on_the_grid(free[each.layer], each, quantizer) for each in track(moments, "Rounding")
    }


def on_the_grid(weights: Weights, moments: Moments, quantizer: Quantizer) -> Weights:
    """The extremes of the kernel stay at the ends of the grid, so the quantizer finds the same grid again.

    The bias takes what is left of the error's mean.
    """
    kernel, groups = weights.kernel.astype(np.float64), moments.layer.groups
    mean, covariance = moments.result()
    grid, rows = Grid.of_kernel(kernel, quantizer), kernel.reshape(len(kernel), -1)
    levels = kernel / grid.step
    nearest = np.clip(np.rint(levels), grid.least, grid.most)
    is_pinned = np.zeros(rows.shape, bool)
    for end in (np.abs(rows).argmax(1),) if quantizer.symmetric else (rows.argmin(1), rows.argmax(1)):
        is_pinned[np.arange(len(rows)), end] = True
    is_pinned = is_pinned.reshape(kernel.shape) & ((nearest == grid.least) | (nearest == grid.most))

    def in_blocks(values: np.ndarray) -> np.ndarray:
        """As [blocks, width, outputs]."""
        split = values.reshape(groups, len(kernel) // groups, -1, moments.width)
        return split.transpose(0, 2, 3, 1).reshape(len(mean), moments.width, -1)

    least, most = (in_blocks(np.where(is_pinned, nearest, end)) for end in (grid.least, grid.most))
    chosen = _compensated(in_blocks(levels), least, most, _damped(covariance, mean, moments.count))
    chosen = chosen.reshape(groups, -1, len(kernel) // groups).transpose(0, 2, 1).reshape(kernel.shape) * grid.step
    lost = (kernel - chosen).reshape(groups, len(kernel) // groups, -1) @ mean.reshape(groups, -1, 1)
    return Weights(chosen.astype(np.float32), (weights.bias + lost.ravel()).astype(np.float32))


def _damped(covariance: np.ndarray, mean: np.ndarray, rows: int) -> np.ndarray:
    diagonal = np.arange(width := mean.shape[1])
    energy = covariance[:, diagonal, diagonal].clip(0) + DAMPING * mean**2
    floor = 0.1 * energy.mean(1, keepdims=True) + 1e-30
    covariance[:, diagonal, diagonal] += (DAMPING + DAMPING_PER_SCARCITY * width / rows) * (energy + floor)
    return covariance


def _compensated(levels: np.ndarray, least: np.ndarray, most: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Whole numbers near the levels, chosen one column at a time, and those of the strongest inputs first.

    With the covariance as U D U', for a unit upper triangle U, the error is a sum of squares with one for each column.
    """
    blocks = np.arange(len(levels))[:, None]
    order = np.argsort(-np.einsum("bii->bi", covariance), 1)
    backward = order[:, ::-1]
    upper = np.linalg.cholesky(covariance[blocks[..., None], backward[..., None], backward[:, None]])[:, ::-1, ::-1]
    feedback = (upper / np.einsum("bii->bi", upper)[:, None]).transpose(0, 2, 1).astype(np.float32, order="C")
    levels, least, most = (each[blocks, order].astype(np.float32) for each in (levels, least, most))
    chosen, errors = np.empty_like(levels), np.empty_like(levels)
    for start in range(0, levels.shape[1], _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        wanted = levels[:, part] + feedback[:, part, :start] @ errors[:, :start]
        for at in range(start, start + wanted.shape[1]):
            own = wanted[:, at - start] + (feedback[:, at, None, start:at] @ errors[:, start:at])[:, 0]
            chosen[:, at] = np.rint(own).clip(least[:, at], most[:, at])
            errors[:, at] = levels[:, at] - chosen[:, at]
    return chosen[blocks, np.argsort(order, 1)]
