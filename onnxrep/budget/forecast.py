"""What the first so many candidates would gain and lose, by the trials so far."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from onnxrep.fit.search import Candidate

MOST_SAVED = 0.9  # of the time


class Forecast:
    """Between trials, the time saved follows the savings, and the loss follows the sensitivities."""

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        self.order = sorted(candidates, key=lambda each: each.error_per_saving)
        self._savings = np.cumsum([0, *(each.saving for each in self.order)])
        self._errors = np.cumsum([0, *(each.sensitivity + 1e-20 for each in self.order)])
        self._trials = {0: (0.0, 0.0)}

    def count_for(self, saving: float) -> int:
        return min(int(np.searchsorted(self._savings, saving)), len(self.order))

    def add(self, count: int, speed_up: float, loss: float) -> None:
        self._trials[count] = 1 - 1 / speed_up, min(loss, 100)

    def untried(self) -> Iterator[tuple[int, float, float]]:
        """Each count, with its speed-up and its loss."""
        counts = sorted(self._trials)
        saved, lost = np.maximum.accumulate([self._trials[count] for count in counts]).T
        speeds = 1 / (1 - _along(self._savings, counts, saved).clip(0, MOST_SAVED))
        losses = _along(self._errors, counts, lost)
        return ((count, speeds[count], losses[count]) for count in range(len(speeds)) if count not in self._trials)


def _along(scale: np.ndarray, counts: list[int], known: np.ndarray) -> np.ndarray:
    """Past the last trial, in proportion."""
    return np.interp(scale, scale[counts], known) * np.maximum(scale / scale[counts[-1]], 1)
