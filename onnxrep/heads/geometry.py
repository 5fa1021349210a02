"""The arithmetic that the forms of head share."""

from __future__ import annotations

import numpy as np


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def to_corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def cell_centres(row: np.ndarray, column: np.ndarray) -> np.ndarray:
    return np.stack([column, row], axis=1).astype(np.float32) + 0.5


def fit_centres(boxes: np.ndarray, *terms: np.ndarray) -> np.ndarray:
    """The factors with which the terms sum most nearly to the boxes' centres."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return np.linalg.lstsq(np.stack(terms, -1).reshape(-1, len(terms)).astype(float), centres.ravel(), None)[0]


def logit(chances: np.ndarray) -> np.ndarray:
    """Rounding may have put a chance a little outside 0 to 1."""
    chances = chances.clip(0, 1)
    with np.errstate(divide="ignore"):
        return np.log(chances) - np.log1p(-chances)


def turned(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    x, y, cos, sin = points[..., 0], points[..., 1], np.cos(angles), np.sin(angles)
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def outlines(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The four corners of each box once it is turned about its centre: [N, 4, 2]."""
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    return centres + turned(boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] - centres, angles[:, None])


def enclosing(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    corners = outlines(boxes, angles)
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
