"""Swapping as many activations as a bound on the drift allows, within a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite
from time import monotonic

import numpy as np

from onnxrep.fit.augment import Varied
from onnxrep.fit.drift import drift
from onnxrep.fit.network import Network, Variant
from onnxrep.fit.relu.hinges import best_hinges, sensitivities, swapped_and_refitted
from onnxrep.fit.samples import Samples

Distil = Callable[[Variant, float, float], Variant]  # from a start and its drift, for so many seconds
FEWEST_VARIED = 256
HOPED_GAIN = 2.0  # by how much distillation is first expected to divide the drift
# Each round's share of the time that is left, and how much more the next round is expected to gain.
ROUNDS = ((0.15, 1.15), (0.6, 1.0), (1.0, 1.0))
CAUTION = 0.85  # on the last round's expected gain while no distilled attempt holds, since a near miss is worth nothing


@dataclass(frozen=True)
class Attempt:
    variant: Variant
    drift: float
    distilled: bool = False

    @property
    def count(self) -> int:
        return len(self.variant.swapped)


class Search:
    """An attempt swaps the `count` least sensitive activations. Only `held_out` judges it."""

    def __init__(self, network: Network, fitted: Samples, held_out: Samples, limit: float) -> None:
        self.network, self.fitted, self.held_out, self.limit = network, fitted, held_out, limit
        self._varied = Samples(Varied(fitted, network.channel_axis), range(max(len(fitted), FEWEST_VARIED)))
        self.total = len(network.activations)
        self._original = network.runner(Variant(), network.ends)
        self._hinges = best_hinges(network, self._varied)
        self._refits: dict[int, Attempt] = {}
        self._refit_seconds = 0.0
        self.best = self._refit(self.total)

    @property
    def holds(self) -> bool:
        return isfinite(self.best.drift) and self.best.drift <= self.limit

    @property
    def is_complete(self) -> bool:
        return self.holds and self.best.count == self.total

    def narrow(self, deadline: float) -> None:
        """Find the most that least squares alone can swap. Past the deadline, the first that holds will do."""
        while not (self.holds and monotonic() + self._refit_seconds > deadline):
            holding = self.best.count if self.holds else 0
            failing = min((count for count in self._refits if count > holding), default=0)
            if failing <= holding + 1:
                return
            self._consider(self._refit(min(max(self._most_within(self.limit), holding + 1), failing - 1)))

    def distil(self, distil: Distil, deadline: float) -> None:
        """In rounds, each of which learns how much distillation gains, and so how many the next can swap."""
        gain, latest = HOPED_GAIN, self.best
        for share, growth in ROUNDS[-1:] if self.is_complete else ROUNDS:
            gain *= CAUTION if share == 1 and not (self.holds and self.best.distilled) else 1
            count = self.total if self.is_complete else max(self._most_within(self.limit * gain), self.best.count)
            if count not in self._refits and deadline - monotonic() < 3 * self._refit_seconds:
                count = self.best.count
            start = next((each for each in (latest, self.best) if each.count == count), None) or self._refit(count)
            if (seconds := share * (deadline - monotonic())) <= 0 or not 0 < start.drift < inf:
                return
            result = self._judge(distil(start.variant, start.drift, seconds), distilled=True)
            latest = min(start, result, key=lambda each: each.drift)
            self._consider(latest)
            gain = growth * self._refits[count].drift / latest.drift

    def _consider(self, attempt: Attempt) -> None:
        def merit(each: Attempt) -> tuple[int, float]:
            return (each.count if each.drift <= self.limit and isfinite(each.drift) else -each.count), -each.drift

        self.best = max(self.best, attempt, key=merit)

    def _refit(self, count: int) -> Attempt:
        if count not in self._refits:
            names = list(self.network.activations if count == self.total else self._sensitivities)[:count]
            started = monotonic()
            self._refits[count] = self._judge(swapped_and_refitted(self.network, names, self._hinges, self._varied))
            self._refit_seconds = monotonic() - started
        return self._refits[count]

    def _judge(self, variant: Variant, distilled: bool = False) -> Attempt:
        network = self.network
        runner = network.runner(variant, network.ends)
        feeds = self.held_out.feeds(network.input)  # too many to keep their results, as a Trial would
        found = drift(((self._original(feed), runner(feed)) for feed in feeds), network.ends)
        return Attempt(variant, found if isfinite(found) else inf, distilled)

    @cached_property
    def _sensitivities(self) -> dict[str, float]:
        return sensitivities(self.network, self._hinges, self._varied)

    def _most_within(self, bound: float) -> int:
        """Independent errors add as squares; the refits so far say how much of that sum a refit leaves."""
        summed = np.sqrt(np.cumsum(np.square(list(self._sensitivities.values())))).clip(1e-12, 1e12)
        counts = sorted(self._refits)
        left = [min(self._refits[count].drift, 1e12) / summed[count - 1] for count in counts]
        expected = summed * np.interp(np.arange(1, self.total + 1), counts, left)
        return int(np.flatnonzero(expected <= bound).max(initial=-1)) + 1
