"""From a head's extra fields to shapes in an image's own pixels."""

from __future__ import annotations

from math import ceil, floor
from typing import Any

import numpy as np

from onnxrep.evaluation.image_model import Seen
from onnxrep.heads.extras import Angle, Extra, Keypoints, Masks
from onnxrep.heads.geometry import outlines


def shapes(
    extra: Extra | None, fields: np.ndarray, box: np.ndarray, seen: Seen, size: tuple[int, int]
) -> dict[str, Any]:
    """The optional fields of one `Detection`. `box` is on the image already, and `size` is the input's."""
    scale, corner = np.array(seen.placement[:2]), np.array(seen.placement[2:])
    if isinstance(extra, Angle):
        (points,) = outlines(fields[None, :4], fields[4:])
        return {"outline": list(map(tuple, ((points - corner) / scale).tolist()))}
    if isinstance(extra, Keypoints):
        points = np.ones((extra.channels // extra.values, 3))
        points[:, : extra.values] = fields.reshape(-1, extra.values)
        points[:, :2] = (points[:, :2] - corner) / scale
        return {"keypoints": list(map(tuple, points.tolist()))}
    if isinstance(extra, Masks):
        logits = np.tensordot(fields, seen.outputs[extra.prototypes][seen.place].astype(np.float32), 1)
        per_pixel = np.array(logits.shape[::-1]) / size
        return {"mask": _runs(logits, box, scale * per_pixel, corner * per_pixel)}
    return {}


def _runs(logits: np.ndarray, box: np.ndarray, scale: np.ndarray, corner: np.ndarray) -> list[tuple[int, int, int]]:
    """Where the logits are positive inside the box, once they are enlarged to the image."""
    from PIL import Image

    left, top, right, bottom = floor(box[0]), floor(box[1]), ceil(box[2]), ceil(box[3])
    shown = (np.array([[left, top], [right, bottom]]) * scale + corner).ravel().tolist()
    part = Image.fromarray(logits.astype(np.float32)).transform(
        (right - left, bottom - top), Image.Transform.EXTENT, shown, Image.Resampling.BILINEAR
    )
    rows, columns = np.nonzero(np.diff(np.asarray(part) > 0, prepend=False, append=False))
    return list(zip((rows[::2] + top).tolist(), (columns[::2] + left).tolist(), (columns[1::2] + left).tolist()))
