"""From a head's raw maps to boxes and scores, for one image."""

from __future__ import annotations

from collections.abc import Mapping
from math import log

import numpy as np

from onnxrep.heads.geometry import cell_centres
from onnxrep.heads.head import Head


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
        gate = planes[:, head.gate_fields].max(axis=1)
        anchor, row, column = np.nonzero(~(gate < floor))  # NaN stays in, to be noticed
        fields = planes[anchor, :, row, column]
        boxes.append(head.boxes(level, fields, anchor, cell_centres(row, column)))
        scores.append(head.scores(fields))
    return np.concatenate(boxes), np.concatenate(scores)
