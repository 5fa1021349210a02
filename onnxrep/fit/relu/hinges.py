"""The Relu that comes closest to an activation, for each channel, on the values that the channel really takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import inf, isfinite
from typing import NamedTuple

import numpy as np

from onnxrep.fit.network import Network, Variant
from onnxrep.fit.patches import some_places
from onnxrep.fit.refit import refit
from onnxrep.fit.samples import Samples
from onnxrep.fit.sensitivity import Trial
from onnxrep.fit.stream import affordable_feeds
from onnxrep.ops.activation import Activation
from onnxrep.progress import track

ROWS, MOST_FEEDS, KNEES = 2048, 256, 128
FEWEST_TRIED, MOST_TRIED, TRIED_VALUES = 4, 64, 2_000_000  # feeds, and the values in them
TAIL_SHARE, TAIL_REACH = 0.02, 3.0
OFFSET_PENALTY = 0.1  # the next bias cannot make up for an offset where that layer pads with zeros


class Hinge(NamedTuple):
    """`relu(x * scale + shift) + offset`. The layer before takes the first two, and the layers after the offset."""

    scale: np.ndarray
    shift: np.ndarray
    offset: np.ndarray


def best_hinges(network: Network, samples: Samples) -> dict[str, Hinge]:
    """For the activations that have a feeder."""
    feeders = {name: feeder for name in network.activations if (feeder := network.feeder(name))}
    if not feeders:
        return {}
    count, rng = min(affordable_feeds(network, samples), MOST_FEEDS), np.random.default_rng(0)
    runner = network.runner(Variant(), list(feeders.values()))
    rows: dict[str, list[np.ndarray]] = {name: [] for name in feeders}
    for tensors in map(runner, samples.feeds(network.input, count)):
        for name, feeder in feeders.items():
            values = np.moveaxis(tensors[feeder], network.layers[feeder].channel_axis, -1)[None]
            rows[name].append(values[some_places(values.shape[:-1], ROWS // count, rng)])
    return {name: best_hinge(np.concatenate(rows[name]), network.activations[name]) for name in feeders}


def best_hinge(rows: np.ndarray, activation: Activation) -> Hinge:
    """From inputs as [rows, channels]."""
    x = rows.astype(np.float64)
    # A few values are stretched outwards, so that the slope also holds where a channel fires rarely.
    tail = x[:: round(1 / TAIL_SHARE)]
    x = np.sort(np.concatenate([x, x.mean(0) + TAIL_REACH * (tail - x.mean(0))]), axis=0)
    y = activation.apply(x)
    # Sums over the sorted values price all knees at once, by the square error that each removes.
    starts = np.arange(0, len(x), max(len(x) // KNEES, 1))
    # The first knee is at zero for a channel that is always on, which then needs no offset.
    knee, above = np.concatenate([np.minimum(x[:1], 0), x[starts[1:]]]), 1 - starts[:, None] / len(x)
    sx, sxx, sy, sxy = (
        np.add.reduceat(values, starts)[::-1].cumsum(0)[::-1] / len(x) for values in (x, x * x, y, x * y)
    )
    mean, square, product = sx - knee * above, sxx - 2 * knee * sx + knee**2 * above, sxy - knee * sy
    covariance, variance = product - mean * y.mean(0), square - mean**2
    slope = np.clip(covariance / np.maximum(variance, 1e-12), 1e-3, 2)
    offset = y.mean(0) - slope * mean
    gain = slope * (2 * covariance - slope * variance) - OFFSET_PENALTY * offset**2
    best = gain.argmax(0)[None]
    return Hinge(*(np.take_along_axis(values, best, 0)[0] for values in (slope, -slope * knee, offset)))


def swapped_and_refitted(
    network: Network, swap: Iterable[str], hinges: Mapping[str, Hinge], samples: Samples
) -> Variant:
    swap = frozenset(swap)
    scalings = {feeder: hinges[name][:2] for name in swap if (feeder := network.feeder(name))}
    return refit(network, Variant(swap), samples, scalings, f"Refitting for {len(swap)} Relus")


def sensitivities(network: Network, hinges: Mapping[str, Hinge], samples: Samples) -> dict[str, float]:
    """The drift when each activation alone gives way to its hinges, smallest first."""
    count = min(max(TRIED_VALUES // (network.input.size or 1), FEWEST_TRIED), MOST_TRIED)
    trial, found = Trial(network, samples.feeds(network.input, count)), {}
    for name in track(network.activations, "Ranking the activations"):
        variant = Variant(frozenset([name]))
        if feeder := network.feeder(name):
            scale, shift, offset = hinges[name]
            offsets = {name: offset.reshape(-1, *[1] * len(network.layers[feeder].axes))}
            variant = Variant(variant.swapped, {feeder: network.free[feeder].scaled(scale, shift)}, offsets)
        found[name] = moved if isfinite(moved := trial(variant)) else inf
    return dict(sorted(found.items(), key=lambda item: item[1]))
