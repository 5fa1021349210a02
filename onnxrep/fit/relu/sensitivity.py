"""Which activations matter most."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf, isfinite

from onnxrep.fit.relu.drift import drift
from onnxrep.fit.relu.hinges import Hinge
from onnxrep.fit.relu.network import Network, Variant
from onnxrep.fit.relu.stream import Samples
from onnxrep.progress import track

FEWEST_FEEDS, MOST_FEEDS, INPUT_VALUES = 4, 64, 2_000_000


def sensitivities(network: Network, hinges: Mapping[str, Hinge], samples: Samples) -> dict[str, float]:
    """The drift when each activation alone gives way to its hinges, smallest first."""
    count = min(max(INPUT_VALUES // (network.input.size or 1), FEWEST_FEEDS), MOST_FEEDS)
    feeds = list(samples.feeds(network, count))
    expected = list(map(network.runner(Variant(), network.ends), feeds))
    found = {}
    for name in track(network.activations, "Ranking the activations"):
        variant = Variant(frozenset([name]))
        if feeder := network.feeder(name):
            layer, (scale, shift, offset) = network.layers[feeder], hinges[name]
            weights = {feeder: layer.weights.scaled(scale, shift)}
            variant = Variant(variant.swapped, weights, {name: offset.reshape(-1, *[1] * len(layer.axes))})
        moved = drift(zip(expected, map(network.runner(variant, network.ends), feeds)), network.ends)
        found[name] = moved if isfinite(moved) else inf
    return dict(sorted(found.items(), key=lambda item: item[1]))
