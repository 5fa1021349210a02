"""Removing channels: which of a layer's are best told from the others, and the weights that read those instead.

The order is that of Optimal Brain Surgeon (Hassibi and Stork, 1992), on the covariance of each tensor that is read. A
channel goes by being left unread, after which `remove-channels` takes it out of every layer exactly.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxrep.algebra import CostModel
from onnxrep.fit.drift import Arrays
from onnxrep.fit.network import Network, Variant
from onnxrep.fit.patches import Moments, telling_places
from onnxrep.fit.search import Candidate, rungs, vector_multiple
from onnxrep.fit.weights import Weights
from onnxrep.graph.cost import cost_of
from onnxrep.ops.linear import Linear
from onnxrep.regions.channel_group import ChannelGroup, removal_group
from onnxrep.targets.estimate import running_cost

MOST_STEPS, MOST_REMOVED = 8, 0.625  # for one layer; and a share of its channels
LEAST_SAVING = 0.004  # of the model's time, by all of a layer's channels
WIDEST = 2048  # channels of a tensor whose covariance is taken
RIDGE, SCARCITY = 1e-3, 0.2  # the second is for each channel over the rows


@dataclass(eq=False)
class Width:
    """The channels of one layer, which all that read them can do without."""

    name: str
    count: int
    places: dict[str, np.ndarray]  # of these channels, in each tensor that a layer reads
    readers: list[Linear]
    saving: float  # of each channel, as a share of the model's time
    order: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # in which they go


class Removal(NamedTuple):
    width: Width
    channels: int  # the first so many of its order


def _widths_of(network: Network, costs: CostModel) -> list[Width]:
    whole, found, seen = running_cost(network.model.graph), [], set[str]()
    for name in network.free if whole else ():
        layer = network.layers[name]
        if name in seen or layer.groups > 1:
            continue
        group = removal_group(layer.output, layer.channel_axis % (layer.output.rank or 1))
        if layer.output in group.writers and (width := _width(network, group, layer, costs)):
            own = group.numbers[layer.output]
            seen.update(each.name for each in group.writers if np.isin(group.numbers[each], own).any())
            width.saving /= costs.whole_price(whole) if whole else 1
            found += [width] * (width.saving * width.count >= LEAST_SAVING)
    return found


def _width(network: Network, group: ChannelGroup, layer: Linear, costs: CostModel) -> Width | None:
    """None unless its channels stay together, so that every width stays a multiple."""
    own = group.numbers[layer.output]
    held = {tensor: count for tensor, numbers in group.numbers.items() if (count := np.isin(numbers, own).sum())}
    readers = [each for each in group.readers if each.source in held]
    if group.is_fixed[own].any() or len(set(own)) < len(own) or {*held.values()} != {len(own)} or not readers:
        return None
    if any(tensor.name in network.ends for tensor in held):
        return None
    if any(each.groups > 1 or each.output.name not in network.free or each.shape[1] > WIDEST for each in readers):
        return None
    ends = [(each.node, each.source) for each in readers] + [(node, node.output) for node in group.passing]
    ends += [(each.node, tensor) for tensor, each in group.writers.items()]
    prices = ((cost_of(node), len(group.numbers[tensor])) for node, tensor in ends if tensor in held)
    saving = sum(costs.price(cost) / count for cost, count in prices if cost)
    places = {each.source.name: (group.numbers[each.source] == own[:, None]).argmax(1) for each in readers}
    return Width(layer.output.name, len(own), places, readers, saving)


class Pruning:
    """Call `measure` for each feed, then `weigh` for each of some others, and then `candidates`.

    In the covariances, a place counts by how much the outputs depend on it. Sensitivities are from the real errors.
    """

    def __init__(self, network: Network, costs: CostModel, seed: int) -> None:
        self._network, self._rng, self._multiple = network, np.random.default_rng(seed), vector_multiple(costs)
        self.widths = _widths_of(network, costs)
        self._axes = {each.source.name: each.channel_axis for width in self.widths for each in width.readers}
        self._moments, self._weights = defaultdict[str, Moments](Moments), dict[str, np.ndarray]()
        self._sums, self._feeds = Counter[Removal](), Counter[str]()

    def _read(self, values: Arrays, gradients: Arrays) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        for name, axis in self._axes.items():
            if name in gradients:
                x, gradient = (np.moveaxis(each[name], axis, 0) for each in (values, gradients))
                yield name, x.reshape(len(x), -1).astype(np.float32, copy=False), gradient.reshape(len(x), -1)

    def measure(self, values: Arrays, gradients: Arrays) -> None:
        for name, x, gradient in self._read(values, gradients):
            squares = np.square(gradient)
            self._weights[name] = self._weights.get(name, 0) + squares.sum(1)
            self._moments[name].add(x[None, :, telling_places(squares.sum(0), self._rng)[0]])

    @cached_property
    def _seconds(self) -> dict[str, np.ndarray]:
        readers = [each for width in self.widths for each in width.readers]
        padded = {each.source.name for each in readers if any(axis.before or axis.after for axis in each.axes)}
        return {name: _second_moments(self._moments.pop(name), name not in padded) for name in self._weights}

    @cached_property
    def _removals(self) -> dict[Width, list[Removal]]:
        """Each takes more channels of a layer than the one before."""
        widths = [width for width in self.widths if set(width.places) <= set(self._weights)]  # else no gradient came
        for width in widths:
            inverses = {name: np.linalg.inv(self._seconds[name])[np.ix_(at, at)] for name, at in width.places.items()}
            own = {name: self._weights[name][at] for name, at in width.places.items()}
            width.order = _cheapest_first(inverses, own, int(MOST_REMOVED * width.count))
        return {width: [Removal(width, count) for count in _counts(width, self._multiple)] for width in widths}

    @cached_property
    def _stand_ins(self) -> dict[str, list[tuple[Removal, np.ndarray, np.ndarray, np.ndarray]]]:
        """For each tensor that is read, the channels that each removal takes from it, and their regression."""
        found = defaultdict(list)
        for removal in (each for own in self._removals.values() for each in own):
            for name, places in removal.width.places.items():
                gone = places[removal.width.order[: removal.channels]]
                told, shift = self._regression(name, gone)
                found[name].append((removal, gone, told.astype(np.float32), shift.astype(np.float32)))
        return found

    def weigh(self, values: Arrays, gradients: Arrays) -> None:
        for name, x, gradient in self._read(values, gradients):
            self._feeds[name] += 1
            products, totals = gradient @ x.T, gradient.sum(1)
            for removal, gone, told, shift in self._stand_ins[name]:
                moved = np.einsum("rc,rc->r", products[gone], told) + shift * totals[gone] - products[gone, gone]
                self._sums[removal] += np.square(moved, dtype=float).sum()

    def candidates(self) -> Iterator[Candidate]:
        for width, own in self._removals.items():
            if feeds := min(self._feeds[name] for name in width.places):
                yield from rungs(
                    Candidate(
                        f"{width.name} less {each.channels}",
                        each.channels * width.saving,
                        self._sums[each] / feeds,
                        each,
                    )
                    for each in own
                )

    def _regression(self, name: str, gone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some channels of a tensor as a sum of the others, and a constant."""
        second, channels = self._seconds[name], len(self._weights[name])
        kept = np.setdiff1d(np.arange(len(second)), gone)
        told = np.zeros((len(gone), channels + 1))
        told[:, kept] = np.linalg.solve(second[np.ix_(kept, kept)], second[np.ix_(kept, gone)]).T
        return told[:, :-1], told[:, -1]

    def variant(self, removals: Iterable[Removal]) -> Variant:
        most: dict[Width, int] = {}
        for width, channels in removals:
            most[width] = max(most.get(width, 0), channels)
        gone: dict[str, list[int]] = defaultdict(list)
        for width, channels in most.items():
            for name, places in width.places.items():
                gone[name] += places[width.order[:channels]].tolist()
        regressions = {name: self._regression(name, np.array(each)) for name, each in gone.items()}
        weights, unread = {}, {}
        for layer in {each.output.name: each for width in most for each in width.readers}.values():
            name, (kernel, bias) = layer.output.name, self._network.free[layer.output.name]
            lost, (told, shift) = gone[layer.source.name], regressions[layer.source.name]
            taps = kernel.reshape(*kernel.shape[:2], -1)
            folded = taps + (taps[:, lost].swapaxes(1, 2) @ told).swapaxes(1, 2)
            folded[:, lost] = 0
            moved = bias + taps[:, lost].sum(2) @ shift
            weights[name] = Weights(folded.reshape(kernel.shape).astype(np.float32), moved.astype(np.float32))
            unread[name] = np.array(lost)
        return Variant(weights=weights, unread=unread)


def _second_moments(moments: Moments, has_constant: bool) -> np.ndarray:
    """With a last channel of ones, if a bias can stand for a constant. It cannot in a layer that pads."""
    (mean,), (covariance,) = moments.result()
    energy = np.diag(covariance)
    ridge = (RIDGE + SCARCITY * len(mean) / moments.count) * (energy + 0.01 * energy.mean()) + 1e-6 * mean**2 + 1e-12
    covariance, mean = covariance + np.diag(ridge), np.append(mean, [1] * has_constant)
    return np.pad(covariance, (0, int(has_constant))) + np.outer(mean, mean)


def _counts(width: Width, multiple: int) -> list[int]:
    """Of the channels that may go, so that a multiple is left."""
    step = multiple * -(-len(width.order) // (multiple * MOST_STEPS))
    first = (
        (width.count - 1) // multiple * multiple if step == multiple else (width.count - step) // multiple * multiple
    )
    return [width.count - left for left in range(first, max(width.count - len(width.order), 1) - 1, -step)]


def _cheapest_first(inverses: Mapping[str, np.ndarray], weights: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """A channel costs its weight times the variance that those which are left do not explain."""
    order: list[int] = []
    diagonals = {name: np.diag(each).copy() for name, each in inverses.items()}
    taken = {name: np.zeros((count, len(each))) for name, each in inverses.items()}  # the rows of a Cholesky factor
    for row in range(count):
        costs = np.sum([weights[name] / np.maximum(each, 1e-30) for name, each in diagonals.items()], 0)
        costs[order] = np.inf
        order.append(channel := int(costs.argmin()))
        for name, factor in taken.items():
            column = inverses[name][channel] - factor[:row, channel] @ factor[:row]
            factor[row] = column / np.sqrt(max(column[channel], 1e-30))
            diagonals[name] -= factor[row] ** 2
    return np.array(order, int)
