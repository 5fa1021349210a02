"""How the calibration samples are shared out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxrep.fit.samples import Samples, batch_size
from onnxrep.graph import Model, Tensor
from onnxrep.runtime.feeds import Feed

MOST_SAMPLES = 320
HELD_EVERY, FEWEST_TO_HOLD_OUT = 4, 16
SURVEYED_ELEMENTS, FEWEST_SURVEYED, MOST_SURVEYED = 4e8, 16, 128


class Data:
    """`held_out` are for measuring alone, unless there are so few samples that all are `fitted`."""

    def __init__(self, source: Sequence[np.ndarray], tensor: Tensor, hold_out: bool = True) -> None:
        count = min(len(source), max(MOST_SAMPLES, batch_size(tensor)))
        chosen = [index * len(source) // count for index in range(count)]
        self.holds_out, self._input = hold_out and count >= FEWEST_TO_HOLD_OUT, tensor
        self.batch = batch_size(tensor)
        held = chosen[HELD_EVERY - 1 :: HELD_EVERY] if self.holds_out else []
        self.fitted = Samples(source, sorted({*chosen} - {*held}))
        self.held_out = [source[index] for index in held or chosen] if hold_out else []

    def feeds(self, most: int = MOST_SAMPLES) -> tuple[Iterator[Feed], int]:
        """Of so many of the fitted samples, evenly spaced; with how many the feeds are."""
        some = Samples.spread(self.fitted, most, self._input)  # type: ignore[arg-type]
        return some.feeds(self._input), some.batches(self._input)

    def surveyed(self, model: Model, most: int = MOST_SURVEYED) -> list[Feed]:
        """Fewer for a larger model. Few samples are taken again, with other random gradients."""
        elements = sum(tensor.size or 0 for tensor in model.graph.tensors().values()) or 100 * self.fitted[0].size
        count = int(np.clip(SURVEYED_ELEMENTS / elements, FEWEST_SURVEYED, most))
        feeds = list(self.feeds(count * self.batch)[0])
        return feeds * max(FEWEST_SURVEYED // len(feeds), 1)
