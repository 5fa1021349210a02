"""The range of each channel on the user's samples, which pass through one batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxrep.check import Runner, require_runnable
from onnxrep.errors import CannotCheck, OnnxrepError
from onnxrep.graph import Model, snapshot
from onnxrep.progress import track

MOST_SAMPLES = 512


class Range(NamedTuple):
    """Along the tensor's second axis. Zero is always inside."""

    lowest: np.ndarray
    highest: np.ndarray


class Batches:
    """At most `most` of the samples, evenly spaced, as feeds of the model's own batch size."""

    def __init__(self, model: Model, samples: Sequence[np.ndarray], most: int = MOST_SAMPLES) -> None:
        self._input, self._samples = model.graph.inputs[0], samples
        self.size = (self._input.shape or (1,))[0] or 1
        self.count = min(len(samples), max(most, self.size))

    def __len__(self) -> int:
        return -(-self.count // self.size)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        chosen = np.resize(np.arange(self.count) * len(self._samples) // self.count, (len(self), self.size))
        for batch in chosen.tolist():
            yield {self._input.name: np.stack([self._samples[index] for index in batch])}


def measure_ranges(model: Model, names: Sequence[str], batches: Batches) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    try:
        require_runnable(model)
        runner = Runner(snapshot(model), names)
        for feed in track(batches, "Measuring ranges", len(batches)):
            values = runner(feed)
            for name in names:
                ranges[name] = _widened(ranges.get(name), np.atleast_2d(values[name]))
    except CannotCheck as error:
        raise CannotCheck(f"onnxruntime cannot run the model on the calibration data: {error}") from None
    for name, found in ranges.items():
        if not np.isfinite(found).all():
            raise OnnxrepError(f"the tensor {name!r} is not finite on the calibration data; check the preprocessing")
    return ranges


def _widened(known: Range | None, values: np.ndarray) -> Range:
    axes = (0, *range(2, values.ndim))
    lowest, highest = values.min(axes, initial=0), values.max(axes, initial=0)
    if known is None:
        return Range(lowest, highest)
    if len(lowest) != len(known.lowest):  # the axis depends on the data, so it holds no channels
        lowest, highest, known = lowest.min(initial=0), highest.max(initial=0), _whole(known)
    return Range(np.minimum(known.lowest, lowest), np.maximum(known.highest, highest))


def _whole(known: Range) -> Range:
    return Range(known.lowest.min(initial=0, keepdims=True), known.highest.max(initial=0, keepdims=True))
