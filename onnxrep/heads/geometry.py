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
