"""Swapping the activations that save the most for their harm, as many as a bound allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from math import inf
from time import monotonic

import numpy as np

from onnxrep.fit.augment import Views
from onnxrep.fit.network import Network, Variant
from onnxrep.fit.relu.hinges import best_hinges, harms, swapped_and_refitted
from onnxrep.fit.relu.judge import Attempt, Judge
from onnxrep.fit.relu.profile import profiles
from onnxrep.fit.relu.slopes import Slopes, slopes_of
from onnxrep.fit.samples import Samples
from onnxrep.progress import track

Distil = Callable[[Variant, float], Variant]  # from a start, with this share of the time or the steps that are left
FEWEST_FITTED = 384
PROFILED_ELEMENTS, FEWEST_PROFILED, MOST_PROFILED = 6e8, 24, 128  # of the activations; and feeds
CLOSE_ENOUGH, MOST_REFITS = 0.04, 7  # the first is a share of the whole saving
TRIAL_SHARE = 0.25  # of distillation
LEAST_GAIN, FURTHER_GAIN = 1.02, 1.05  # by which the trial must divide the error; and the rest is expected to


class Search:
    """An attempt swaps the first `count` of `order`. `savings` are for each element."""

    def __init__(
        self, network: Network, fitted: Samples, judge: Judge, savings: Mapping[str, float], seed: int
    ) -> None:
        self.network, self.fitted, self.judge, self._seed = network, fitted, judge, seed
        self._views = Views(fitted, network.channel_axis, seed).first(FEWEST_FITTED)
        sizes = {name: network.tensors[name].size or 1 for name in network.activations}
        count = int(np.clip(PROFILED_ELEMENTS / sum(sizes.values()), FEWEST_PROFILED, MOST_PROFILED))

        def slopes(seed: int, description: str) -> Iterator[Slopes]:
            feeds = track(self._views.feeds(network.input, count), description, count)
            return slopes_of(network, feeds, judge.emphasis, seed)

        found = profiles(slopes(seed, "Measuring the activations"), seed)
        self._hinges = best_hinges(network, found)
        harm = dict.fromkeys(sizes, 0.0)
        if judge.limit != inf:
            harm = harms(self._hinges, found, slopes(seed + 1, "Ranking the activations"))
        saved = {name: savings[name] * size for name, size in sizes.items()}
        self.order = sorted(sizes, key=lambda name: harm[name] / saved[name])
        # By the count. Independent errors add as squares.
        self._harm = np.cumsum([0, *(min(harm[name], 1e12) + 1e-20 for name in self.order)])
        self._saved = np.cumsum([0, *map(saved.__getitem__, self.order)]) / sum(saved.values())
        self._refits: dict[int, Attempt] = {}
        self._refit_seconds = 0.0
        self.best = self._refit(len(self.order))

    @property
    def is_complete(self) -> bool:
        return self.best.holds and self.best.count == len(self.order)

    def narrow(self, deadline: float) -> None:
        """Find the most that least squares alone can swap. Past the deadline, the first that holds will do."""
        while not self.is_complete:
            holding = self.best.count if self.best.holds else 0
            failing = min(count for count in self._refits if count > holding)
            is_late = len(self._refits) >= MOST_REFITS or monotonic() + self._refit_seconds > deadline
            is_close = self._saved[failing - 1] - self._saved[holding] < CLOSE_ENOUGH
            if failing == holding + 1 or (holding and (is_late or is_close)):
                return
            self._consider(self._refit(self._between(holding, failing)))

    def distil(self, distil: Distil) -> None:
        """A trial shows how much distillation gains, and so how many more can be swapped in the time that is left."""
        start = self.best
        if not 0 < start.error < inf:
            return
        if not self.is_complete:
            self._consider(self.judge(distil(start.variant, TRIAL_SHARE), distilled=True))
            if (gain := start.error / max(self.best.error, 1e-30)) < LEAST_GAIN:
                return
            bolder = self._most_within_load(FURTHER_GAIN * gain)
            start = self._refit(bolder) if bolder > start.count else self.best
        self._consider(self.judge(distil(start.variant, 1), distilled=True))

    def _between(self, holding: int, failing: int) -> int:
        """Where the loss should meet the bound, if it grows as the root of the harm. Each end gives way a little."""
        low, high = self._refits[holding].load if holding else 0, min(self._refits[failing].load, 1e6)
        share = np.clip((1 - low) / (high - low), 0.25 * bool(holding), 0.75)
        harm = np.interp(share, [0, 1], np.sqrt(self._harm[[holding, failing]])) ** 2
        return int(np.clip(self._most_within(harm), holding + 1, failing - 1))

    def _most_within_load(self, load: float) -> int:
        """By the refits so far, with their loads made to rise."""
        counts = sorted(self._refits)
        loads = np.maximum.accumulate([0, *(min(self._refits[count].load, 1e6) for count in counts)])
        return self._most_within(np.interp(load, loads, np.sqrt(self._harm[[0, *counts]])) ** 2 * (1 + 1e-9))

    def _most_within(self, harm: float) -> int:
        return int(np.searchsorted(self._harm, harm, "right")) - 1

    def _consider(self, attempt: Attempt) -> None:
        self.best = max(self.best, attempt, key=lambda each: (each.count if each.holds else -each.count, -each.error))

    def _refit(self, count: int) -> Attempt:
        if count not in self._refits:
            started = monotonic()
            variant = swapped_and_refitted(self.network, self.order[:count], self._hinges, self._views, self._seed)
            self._refits[count] = self.judge(variant)
            self._refit_seconds = monotonic() - started
        return self._refits[count]
