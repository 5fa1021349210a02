"""The range of each channel on the user's samples, which pass through one batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from onnxrep.errors import CannotCheck, OnnxrepError
from onnxrep.graph import Model, snapshot
from onnxrep.progress import track
from onnxrep.runtime.feeds import Feed
from onnxrep.runtime.runner import Runner, require_runnable


class Range(NamedTuple):
    """Along the tensor's second axis. Zero is always between `lowest` and `highest`."""

    lowest: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    power: np.ndarray  # the mean square
    active: np.ndarray  # the share of values that are not zero

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.power - self.mean**2, 0)


def measure_ranges(model: Model, names: Sequence[str], feeds: Iterable[Feed], count: int) -> dict[str, Range]:
    """In the order of `names`, over `count` feeds."""
    totals: dict[str, np.ndarray] = {}
    try:
        require_runnable(model)
        runner = Runner(snapshot(model), names)
        for feed in track(feeds, "Measuring ranges", count):
            values = runner(feed)
            for name in names:
                with np.errstate(all="ignore"):
                    totals[name] = _joined(totals.get(name), _summary(np.atleast_2d(values[name])))
    except CannotCheck as error:
        raise CannotCheck(f"onnxruntime cannot run the model on the calibration data: {error}") from None
    for name, found in totals.items():
        if not np.isfinite(found).all():
            raise OnnxrepError(f"the tensor {name!r} is not finite on the calibration data; check the preprocessing")
    return {name: Range(*found[:2], *found[2:] / count) for name, found in totals.items()}


def _summary(values: np.ndarray) -> np.ndarray:
    """The fields of a Range, as rows."""
    rows = np.moveaxis(values, 1, 0).reshape(values.shape[1], values.size // (values.shape[1] or 1))
    sums = rows.sum(1, np.float64), np.einsum("cn,cn->c", rows, rows, dtype=np.float64), np.count_nonzero(rows, axis=1)
    return np.stack([rows.min(1, initial=0), rows.max(1, initial=0), *(each / (rows.shape[1] or 1) for each in sums)])


def _joined(known: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    if known is None:
        return new
    if known.shape != new.shape:  # the axis depends on the data, so it holds no channels
        known, new = _whole(known), _whole(new)
    return np.vstack([np.minimum(known[0], new[0]), np.maximum(known[1], new[1]), known[2:] + new[2:]])


def _whole(summary: np.ndarray) -> np.ndarray:
    means = summary[2:].sum(1) / (summary.shape[1] or 1)
    return np.array([summary[0].min(initial=0), summary[1].max(initial=0), *means])[:, None]
