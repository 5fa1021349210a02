"""How far one tensor is from another."""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

import numpy as np

SINGLE_TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2
# onnxruntime's Sigmoid jitters by about 2e-7 however small its result is.
SIGMOID_JITTER = 5e-7
_FEWEST_ROWS = 16
_QUIETEST_FIELD = 0.01  # of the whole tensor's range


class Gap(NamedTuple):
    absolute: float
    relative: float  # to the expected tensor's range: its largest magnitude
    compared: int  # how many finite values


def gap(expected: Any, actual: Any, by_field: bool = False, jitter: float = 0.0) -> Gap:
    """`by_field` judges each column of detections on its own scale. `jitter` is forgiven in probabilities."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = list(expected.values()), [actual[key] for key in expected]
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        gaps = [Gap(0, 0, 0), *(gap(e, a, by_field, jitter) for e, a in zip(expected, actual))]
        return Gap(max(g.absolute for g in gaps), max(g.relative for g in gaps), sum(g.compared for g in gaps))
    if expected is None and actual is None:
        return Gap(0, 0, 0)
    if (
        type(expected) is not type(actual)
        or isinstance(expected, list | dict)
        or np.shape(expected) != np.shape(actual)
    ):
        return Gap(inf, inf, 1)
    expected, actual = np.asarray(expected), np.asarray(actual)
    if not expected.size:
        return Gap(0, 0, 0)
    if expected.dtype.kind != "f" or actual.dtype.kind != "f":
        return Gap(0, 0, expected.size) if np.array_equal(expected, actual) else Gap(inf, inf, expected.size)
    with np.errstate(all="ignore"):
        return _float_gap(np.atleast_1d(expected), np.atleast_1d(actual), by_field, jitter)


def _float_gap(expected: np.ndarray, actual: np.ndarray, by_field: bool, jitter: float) -> Gap:
    kind = np.result_type(expected, actual, np.float32)
    expected, actual, compared = expected.astype(kind, copy=False), actual.astype(kind, copy=False), expected.size
    difference = expected - actual
    absolute = float(np.abs(difference, out=difference).max())
    if not np.isfinite(absolute):
        finite = np.isfinite(expected)
        if (
            not np.array_equal(expected[~finite], actual[~finite], equal_nan=True)
            or not np.isfinite(actual[finite]).all()
        ):
            return Gap(inf, inf, compared)
        expected, difference, compared = np.where(finite, expected, 0), np.where(finite, difference, 0), finite.sum()
        absolute = float(difference.max())
    if not absolute:
        return Gap(0, 0, int(compared))
    rows = row_axes(expected.shape) if by_field else None
    lowest, highest = expected.min(rows), expected.max(rows)
    scale = np.maximum(highest, -lowest)
    is_probability = (lowest >= 0) & (highest <= 1)
    if rows is not None:
        # A nearly dead channel is small by cancellation, and carries the rounding of the larger terms behind it.
        is_score = is_probability & ((expected > 0).mean(rows) > 0.5)
        scale = np.where(is_score, scale, np.maximum(scale, _QUIETEST_FIELD * scale.max()))
    excess = np.maximum(difference.max(rows) - jitter * is_probability, 0)
    return Gap(absolute, float(np.where(excess > 0, excess / scale, 0).max()), int(compared))


def row_axes(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """All axes but that of the fields: [boxes, fields], [batch, boxes, fields], [batch, fields, boxes] or a grid."""
    if len(shape) == 3 and max(shape[1:]) >= _FEWEST_ROWS:
        return (0, 1) if shape[1] >= shape[2] else (0, 2)
    is_table = len(shape) in (2, 5) and np.prod(shape[:-1]) >= _FEWEST_ROWS
    return tuple(range(len(shape) - 1)) if is_table else None
