"""The one search: take the candidates that save most for the error that they cause, as many as a bound allows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from time import monotonic
from typing import Any

import numpy as np

from onnxrep.algebra import CostModel

LEAST_MULTIPLE = 16  # of a width that a vector unit fills
CLOSE_ENOUGH, MOST_ATTEMPTS = 0.04, 7  # for a trial that takes long; the first is a share of the whole saving


@dataclass(frozen=True)
class Candidate:
    """A cheaper form of one part of a model: a Relu for a SiLU, a gate left shut, or 8 bits for 16."""

    name: str
    saving: float  # by the target's cost model
    sensitivity: float  # the square error that it causes at the outputs, to first order
    rewrite: Any = None  # what its pass needs to know

    @property
    def error_per_saving(self) -> float:
        return self.sensitivity / max(self.saving, 1e-30)


def vector_multiple(costs: CostModel) -> int:
    return int(np.lcm(costs.channel_multiple, LEAST_MULTIPLE))


def rungs(forms: Iterable[Candidate]) -> Iterator[Candidate]:
    """From ever cheaper forms of one part, what each adds to the one before.

    Only those on the convex hull are worth stopping at, and the search takes these in their order.
    """
    left, saving, error = list(forms), 0.0, 0.0
    while left := [each for each in left if each.saving > saving]:
        steps = [
            replace(each, saving=each.saving - saving, sensitivity=max(each.sensitivity - error, 0)) for each in left
        ]
        yield (step := min(steps, key=lambda each: (each.error_per_saving, -each.saving)))
        reached = left[next(place for place, each in enumerate(steps) if each is step)]
        saving, error = reached.saving, max(reached.sensitivity, error)


@dataclass(frozen=True)
class Attempt:
    """The outcome of taking the first `count` candidates."""

    count: int
    load: float  # its loss as a share of the bound
    error: float = 0.0  # a steadier figure, to choose between attempts of one count
    result: Any = None

    @property
    def holds(self) -> bool:
        return self.load <= 1


class Search:
    """`trial` rewrites, refits and judges some candidates. Sensitivities say which counts are worth a trial."""

    def __init__(self, candidates: Iterable[Candidate], trial: Callable[[Sequence[Candidate]], Attempt]) -> None:
        self.order = sorted(candidates, key=lambda each: each.error_per_saving)
        # By the count. Independent errors add as squares.
        self._errors = np.sqrt(np.cumsum([0, *(min(each.sensitivity, 1e12) + 1e-20 for each in self.order)]))
        self._savings = np.cumsum([0, *(each.saving for each in self.order)])
        self._trial, self._attempts, self._seconds = trial, dict[int, Attempt](), 0.0
        self.best = self.attempt(len(self.order))

    @property
    def is_complete(self) -> bool:
        return self.best.holds and self.best.count == len(self.order)

    @property
    def left_out(self) -> list[Candidate]:
        return self.order[self.best.count if self.best.holds else 0 :]

    def narrow(self, deadline: float | None = None, most: int | None = None) -> Search:
        """Find the most that hold. With a deadline trials are dear, so the first that comes close enough will do.

        After `most` attempts it stops, even if none holds.
        """
        while not self.is_complete and len(self._attempts) != most:
            holding = self.best.count if self.best.holds else 0
            failing = min(count for count in self._attempts if count > holding)
            is_late = len(self._attempts) >= MOST_ATTEMPTS or monotonic() + self._seconds > (deadline or inf)
            is_close = self._savings[failing - 1] - self._savings[holding] < CLOSE_ENOUGH * self._savings[-1]
            if failing == holding + 1 or (deadline and holding and (is_late or is_close)):
                break
            self.consider(self.attempt(self._between(holding, failing)))
        return self

    def attempt(self, count: int) -> Attempt:
        if count not in self._attempts:
            started = monotonic()
            self._attempts[count] = self._trial(self.order[:count])
            self._seconds = monotonic() - started
        return self._attempts[count]

    def consider(self, attempt: Attempt) -> None:
        self.best = max(self.best, attempt, key=lambda each: (each.count if each.holds else -each.count, -each.error))

    def most_within(self, load: float) -> int:
        """How many would have this load, by the attempts so far."""
        counts = sorted(self._attempts)
        loads = np.maximum.accumulate([0, *(min(self._attempts[count].load, 1e6) for count in counts)])
        return self._count_at(np.interp(load, loads, self._errors[[0, *counts]]) * (1 + 1e-9))

    def _between(self, holding: int, failing: int) -> int:
        """Where the loss should meet the bound, if it grows as the error. Each end gives way a little."""
        low, high = self._attempts[holding].load if holding else 0, min(self._attempts[failing].load, 1e6)
        share = np.clip((1 - low) / (high - low), 0.25 * bool(holding), 0.75)
        error = np.interp(share, [0, 1], self._errors[[holding, failing]])
        return int(np.clip(self._count_at(error), holding + 1, failing - 1))

    def _count_at(self, error: float) -> int:
        return int(np.searchsorted(self._errors, error, "right")) - 1
