"""How long a fit may go on: by the clock, or for a number of steps, which makes it repeatable."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil, inf
from time import monotonic

from onnxrep.progress import track

TICKS = 200  # of the progress bar


class Allowance:
    def __init__(self, seconds: float, steps: int | None) -> None:
        self._end, self._steps = monotonic() + seconds if steps is None else inf, steps

    def deadline(self, share: float) -> float:
        """When so much of what is left has passed."""
        now = monotonic()
        return now + share * (self._end - now)

    @property
    def is_spent(self) -> bool:
        return self._steps == 0 or monotonic() >= self._end

    def spend(self, share: float, description: str) -> Iterator[float]:
        """For each step of a share of what is left, how much of that share remains."""
        if self._steps is not None:
            count = ceil(share * self._steps)
            self._steps -= count
            yield from (left / count for left in track(range(count, 0, -1), description))
            return
        deadline = self.deadline(share)
        seconds = max(deadline - monotonic(), 1e-9)
        for tick in track(range(TICKS - 1, -1, -1), description):
            while (left := (deadline - monotonic()) / seconds) > tick / TICKS:
                yield left
