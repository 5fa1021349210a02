"""Average precision at an IoU of 0.5, with numpy alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxrep.heads.boxes import Boxes, ious

_RECALLS = np.linspace(0, 1, 101)


def ap50(labels: Sequence[Boxes], found: Sequence[Boxes]) -> float:
    """By COCO's rules: the mean over the labelled classes of the best precision at each of 101 recalls."""
    hits = np.concatenate([_hits(truth, boxes) for truth, boxes in zip(labels, found)])
    order = np.argsort(-np.concatenate([boxes.scores for boxes in found]), kind="stable")
    hits, classes = hits[order], np.concatenate([boxes.labels for boxes in found])[order]
    means = []
    for label, count in zip(*np.unique(np.concatenate([truth.labels for truth in labels]), return_counts=True)):
        right = np.cumsum(hits[classes == label])
        best = np.maximum.accumulate(np.append(right / np.arange(1, len(right) + 1), 0)[::-1])[::-1]
        means.append(best[np.searchsorted(right / count, _RECALLS)].mean())
    return float(np.mean(means))


def _hits(truth: Boxes, found: Boxes) -> np.ndarray:
    """Each box, best first, takes the free label of its class that it overlaps most."""
    overlaps = ious(found.corners, truth.corners)
    overlaps[(found.corners[:, None] == truth.corners).all(axis=2)] = 1  # even if they have no area
    overlaps *= np.equal.outer(found.labels, truth.labels)
    hits = np.zeros(len(overlaps), bool)
    for row in np.flatnonzero((overlaps >= 0.5).any(axis=1)):
        if overlaps[row, column := overlaps[row].argmax()] >= 0.5:
            hits[row], overlaps[:, column] = True, 0
    return hits
