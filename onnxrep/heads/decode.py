"""From a head's raw maps to boxes and scores, for one image."""

from __future__ import annotations

from collections.abc import Mapping
from math import log

import numpy as np

from onnxrep.heads.head import Form, Head, Level


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def to_corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def growth(form: Form, logits: np.ndarray) -> np.ndarray:
    """A box's size over its anchor's."""
    return np.exp(np.minimum(logits, 30)) if form == "exponential" else (2 * sigmoid(logits)) ** 2


def distances(fields: np.ndarray, bins: int) -> np.ndarray:
    """From a cell's centre to the left, top, right and bottom, in cells: the mean of each distribution."""
    if bins == 1:
        return fields[:, :4]
    logits = fields[:, : 4 * bins].reshape(-1, 4, bins)
    weights = np.exp(logits - logits.max(axis=2, keepdims=True))
    return weights @ np.arange(bins, dtype=np.float32) / weights.sum(axis=2)


def cell_centres(row: np.ndarray, column: np.ndarray) -> np.ndarray:
    return np.stack([column, row], axis=1).astype(np.float32) + 0.5


def level_boxes(
    form: Form, bins: int, level: Level, fields: np.ndarray, anchor: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """Left, top, right and bottom in input pixels, for candidates with these fields, anchors and cell centres."""
    if form == "distribution":
        sides = distances(fields, bins)
        return np.concatenate([cells - sides[:, :2], cells + sides[:, 2:]], axis=1) * level.stride
    centres = (cells + (sigmoid(fields[:, :2]) - 0.5) * level.reach) * level.stride
    return to_corners(centres, growth(form, fields[:, 2:4]) * np.array(level.anchors, np.float32)[anchor])


def decode(head: Head, maps: Mapping[str, np.ndarray], least: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Boxes [N, 4] and class scores [N, classes] from maps of [channels, rows, columns], by level, anchor and cell.

    Candidates that cannot score `least` are left out before any exponential is taken.
    """
    floor = log(least / (1 - least)) - 1e-3 if 0 < least < 1 else -np.inf
    boxes, scores = [], []
    for level in head.levels:
        parts = [np.asarray(maps[name], np.float32) for name in level.outputs]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        planes = joined.reshape(len(level.anchors) or 1, -1, *joined.shape[1:])
        gate = planes[:, 4] if level.anchors else planes[:, head.first_class :].max(axis=1)
        anchor, row, column = np.nonzero(~(gate < floor))  # NaN stays in, to be noticed
        fields = planes[anchor, :, row, column]
        boxes.append(level_boxes(head.form, head.bins, level, fields, anchor, cell_centres(row, column)))
        scores.append(sigmoid(fields[:, head.first_class :]) * (sigmoid(fields[:, 4:5]) if level.anchors else 1))
    return np.concatenate(boxes), np.concatenate(scores)
