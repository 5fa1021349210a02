"""Anchor-free heads that give each side's distance from the cell: YOLOv6, and v8 onward."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxrep.heads.geometry import fit_centres
from onnxrep.heads.head import Head, Level

USUAL_BINS = 16


class Distribution(Head):
    """One bin stands for plain distances."""

    form = "distribution"
    layout = "batch, ((left, top, right, bottom) x bins, classes), row, column"

    @property
    def first_class(self) -> int:
        return 4 * self.bins

    @property
    def unbounded_fields(self) -> slice:
        return slice(self.first_class)

    def _distances(self, fields: np.ndarray) -> np.ndarray:
        """From a cell's centre to the left, top, right and bottom, in cells: the mean of each distribution."""
        if self.bins == 1:
            return fields[:, :4]
        logits = fields[:, : self.first_class].reshape(-1, 4, self.bins)
        weights = np.exp(logits - logits.max(axis=2, keepdims=True))
        return weights @ np.arange(self.bins, dtype=np.float32) / weights.sum(axis=2)

    def boxes(self, level: Level, fields: np.ndarray, anchor: np.ndarray, cells: np.ndarray) -> np.ndarray:
        sides = self._distances(fields)
        return np.concatenate([cells - sides[:, :2], cells + sides[:, 2:]], axis=1) * level.stride

    @classmethod
    def guesses(cls, channels: int, anchors: int) -> Iterator[Head]:
        if anchors == 1 and channels % 4 == 0:
            yield cls(bins=channels // 4)
        if anchors == 1 and channels > 4 * USUAL_BINS:
            yield cls(bins=USUAL_BINS)

    def fit_level(
        self, name: str, fields: np.ndarray, anchor: np.ndarray, cells: np.ndarray, boxes: np.ndarray
    ) -> Level:
        sides = self._distances(fields)
        (stride,) = fit_centres(boxes, cells + (sides[:, 2:] - sides[:, :2]) / 2)
        return Level((name,), round(stride))

    def is_valid(self) -> bool:
        return super().is_valid() and not self.levels[0].anchors
