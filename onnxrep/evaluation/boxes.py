"""Overlaps and non-maximum suppression. A box is left, top, right and bottom."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.runtime.images import Placement

MOST_CANDIDATES = 30_000  # the best of an image that go into NMS
_AT_ONCE = 256


class Boxes(NamedTuple):
    """An image's detections, best first."""

    corners: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def only(self, chosen: np.ndarray) -> Boxes:
        return Boxes(*(values[chosen] for values in self))

    def on_image(self, placement: Placement, size: tuple[int, int]) -> Boxes:
        corners = (self.corners - (placement.left, placement.top) * 2) / ((placement.scale_x, placement.scale_y) * 2)
        return self._replace(corners=corners.clip(0, size * 2))


@dataclass(frozen=True)
class Limits:
    score: float
    iou: float
    most: int
    best_class_only: bool = False  # or else a box is a candidate for each class in which it reaches the score

    def __post_init__(self) -> None:
        for flag, share in (("--score", self.score), ("--iou", self.iou)):
            if not 0 <= share <= 1:
                raise OnnxrepError(f"{flag} must be from 0 to 1")
        if self.most < 1:
            raise OnnxrepError("--max-detections must be at least 1")


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width, height = (np.minimum.outer(a[:, i + 2], b[:, i + 2]) - np.maximum.outer(a[:, i], b[:, i]) for i in (0, 1))
    return np.maximum(width, 0) * np.maximum(height, 0)


def ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = intersections(a, b)
    return shared / np.maximum(np.add.outer(areas(a), areas(b)) - shared, 1e-12)


def select(corners: np.ndarray, scores: np.ndarray, limits: Limits, labels: np.ndarray | None = None) -> Boxes:
    """The detections among candidates that have a score for each class. `labels` are the classes to keep."""
    is_good = scores >= limits.score
    if limits.best_class_only:
        is_good &= np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
    if labels is not None:
        is_good &= np.isin(np.arange(scores.shape[1]), labels)
    rows, classes = np.divmod(np.flatnonzero(is_good), scores.shape[1])
    values = scores[rows, classes]
    best = np.arange(len(values))
    if len(values) > MOST_CANDIDATES:
        best = np.flatnonzero(values >= np.partition(values, -MOST_CANDIDATES)[-MOST_CANDIDATES])
    best = best[np.argsort(-values[best], kind="stable")[:MOST_CANDIDATES]]
    return suppress(Boxes(corners[rows[best]], values[best], classes[best]), limits)


def suppress(found: Boxes, limits: Limits) -> Boxes:
    """Greedy NMS within each class. It goes block by block, since the first few usually fill the quota."""

    def clashes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        overlap = ious(found.corners[a], found.corners[b]) > limits.iou
        return overlap & np.equal.outer(found.labels[a], found.labels[b])

    kept = np.empty(0, int)
    for start in range(0, len(found.scores), _AT_ONCE):
        block = np.arange(start, min(start + _AT_ONCE, len(found.scores)))
        block = block[~clashes(kept, block).any(axis=0)]
        beats = np.triu(clashes(block, block), 1)
        is_beaten = np.zeros(len(block), bool)
        for row in np.flatnonzero(beats.any(axis=1)):
            if not is_beaten[row]:
                is_beaten |= beats[row]
        kept = np.concatenate([kept, block[~is_beaten]])
        if len(kept) >= limits.most:
            break
    return found.only(kept[: limits.most])
