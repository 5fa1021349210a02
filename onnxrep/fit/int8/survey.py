"""For each channel of each tensor: its range, and how much noise in it would move the network's ends.

Harm is the variance that an error gives the ends, as a share of their own. It is measured by sending random gradients
back from the ends, so one pass serves every tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from onnxrep.fit.drift import undecoded_tensors
from onnxrep.fit.gradient import Gradients, varies
from onnxrep.fit.int8.quantizer import ACTIVATION_STEPS, Grid
from onnxrep.fit.statistics import Extremes, has_channels, require_finite
from onnxrep.graph import Model, Tensor
from onnxrep.ops.linear import Linear
from onnxrep.progress import track
from onnxrep.runtime.feeds import Feed

# Noise in a dead channel does nothing until it wakes the channel, so each also counts a little for its own sake.
OWN_SHARE = 0.01
STEADY_SHARE = 0.05  # of a rounding error is the same all over a channel, as where the image is flat
# Other images will pass a channel's extreme, by a multiple of its lead over the usual ones. That costs a few pixels of
# a large map, but the whole signal of a small one.
TAIL, LEAST_TAIL, MOST_TAIL = 20, 0.4, 3  # the first is over the map's side
SILENT_SHARE = 0.2  # a channel that rarely fires may yet reach this share of the others' lead


@dataclass
class Channels:
    """Zero is always between `lowest` and `highest`."""

    lowest: np.ndarray
    highest: np.ndarray
    reach: np.ndarray  # above and below zero, with room for other images
    power: np.ndarray  # the mean square
    harm: np.ndarray  # of noise of unit variance
    rounding_harm: np.ndarray  # the same, but sparing the zeros, as rounding does
    shape: tuple[int, ...]  # of the tensor, on the first feed
    scale: np.ndarray  # that these figures have, and the weights in the graph do not have yet

    @property
    def span(self) -> float:
        return float(self.highest.max() - self.lowest.min())

    def scaled(self, by: np.ndarray) -> Channels:
        if by.shape != self.scale.shape:  # amid a shuffle
            return self
        ends, harms = (self.lowest * by, self.highest * by), (self.harm / by**2, self.rounding_harm / by**2)
        return Channels(*ends, self.reach * by, self.power * by**2, *harms, self.shape, self.scale * by)

    def noise(self, scales: np.ndarray | float = 1.0) -> np.ndarray:
        """The harm of rounding the tensor with these scales on its channels."""
        step = ((self.highest * scales).max() - (self.lowest * scales).min()) / ACTIVATION_STEPS
        return self.rounding_harm * (step / scales) ** 2 / 12


Survey = Mapping[Tensor, Channels]


def survey(model: Model, extremes: Mapping[Tensor, Extremes], feeds: Sequence[Feed]) -> dict[Tensor, Channels]:
    """Of the tensors in `extremes`."""
    sums = {tensor: np.zeros((3, found.lowest.shape[1])) for tensor, found in extremes.items()}
    shapes: dict[Tensor, tuple[int, ...]] = {}
    for values, gradients in passes(model, Gradients(model), track(feeds, "Measuring sensitivity")):
        for tensor, total in sums.items():
            shapes.setdefault(tensor, values[tensor.name].shape)
            x = by_channel(tensor, values[tensor.name])
            total[0] += _squares(x) / (x.shape[1] or 1)
            require_finite(tensor, total)
        for tensor, gradient in gradients:
            if tensor in sums:
                rows, x = by_channel(tensor, gradient), by_channel(tensor, values[tensor.name])
                live = rows * (x != 0)
                sums[tensor][1:] += np.nan_to_num(
                    [_squares(rows), _squares(live) + STEADY_SHARE * live.sum(1) ** 2], posinf=0
                )
    found = {}
    for tensor, (lowest, highest) in extremes.items():
        power, harm, rounding_harm = sums[tensor] / len(feeds)
        if tensor.producer and Linear.of(tensor.producer):
            harm += np.divide(OWN_SHARE * (harm @ power) / len(harm), power, out=0 * harm, where=power > 0)
        shape, ends = shapes[tensor], (lowest.min(0), highest.max(0))
        reach = np.stack([_reach(highest, shape), _reach(-lowest, shape)])
        found[tensor] = Channels(*ends, reach, power, harm, rounding_harm, shape, np.ones_like(power))
    return found


def passes(
    model: Model, gradients: Gradients, feeds: Iterable[Feed]
) -> Iterator[tuple[dict[str, np.ndarray], Iterator[tuple[Tensor, np.ndarray]]]]:
    """For each feed, every tensor's values, and the gradients of a random mix of the ends in units of their spread."""
    tensors, rng = model.graph.tensors(), np.random.default_rng(0)
    ends = [tensors[name] for name in undecoded_tensors(model) if name in tensors and varies(tensors[name])]
    for feed in feeds:
        values, seeds = gradients.forward(feed), {}
        with np.errstate(all="ignore"):
            for end in (end for end in ends if values[end.name].size):
                x = values[end.name].astype(np.float32)
                size = (float(x.std()) or float(np.abs(x).max()) or 1) * (x.size * len(ends)) ** 0.5
                seeds[end] = rng.choice(np.array([-1 / size, 1 / size], np.float32), x.shape)
            yield values, gradients.backward(values, seeds)


def _reach(peaks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """From each feed's peaks."""
    usual, high, top = np.quantile(peaks, [0.5, 0.95, 1], axis=0)
    rarity = 1 - np.divide(usual, top, out=0 * top, where=top > 0)
    lead = np.maximum(top - high, SILENT_SHARE * rarity**4 * np.median(top - high))
    return top + lead * np.clip(TAIL / np.sqrt(prod(shape[2:]) or 1), LEAST_TAIL, MOST_TAIL)


def by_channel(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """As [channels, all else]."""
    rows = values.swapaxes(0, 1) if has_channels(tensor) else values[None]
    return rows.reshape(len(rows), -1).astype(np.float32, copy=False)


def harm_of(slope: np.ndarray, error: np.ndarray) -> float:
    """To first order, and as if the channels' errors were independent. Both are `by_channel`."""
    return float(np.nan_to_num(np.square(np.einsum("cn,cn->c", slope, error), dtype=float).sum(), posinf=0))


def rounding_error(values: np.ndarray, grid: Grid) -> np.ndarray:
    step = grid.step.astype(np.float32)
    return np.rint(values / step) * step - values


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("cn,cn->c", rows, rows)
