"""Drawing detections into an image."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxrep.evaluation.results import Detection

if TYPE_CHECKING:
    from PIL.Image import Image

_VISIBLE = 0.5  # the chance from which a keypoint is drawn
_MASK_OPACITY = 110


def draw(image: Image, detections: Sequence[Detection]) -> None:
    """The best end up on top, and masks below everything."""
    from PIL import ImageDraw, ImageFont

    pen, line = ImageDraw.Draw(image, "RGBA"), max(round(max(image.size) / 400), 1)
    font = ImageFont.load_default(4 + 5 * line)
    for each in reversed(detections):
        for row, start, end in each.mask or ():
            pen.rectangle((start, row, end - 1, row), (*_colour(each), _MASK_OPACITY))
    for each in reversed(detections):
        colour = _colour(each)
        if each.outline:
            pen.line([*each.outline, *each.outline[:2]], colour, line, "curve")
        else:
            pen.rectangle(each.box, outline=colour, width=line)
        for x, y, chance in each.keypoints or ():
            if chance >= _VISIBLE:
                pen.ellipse((x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), colour, "black")
        text = " ".join([*each.name.split(), f"{each.score:.2f}"])
        _, _, width, height = pen.textbbox((0, 0), text, font)
        x, y = min(each.outline, key=lambda point: point[1]) if each.outline else each.box[:2]
        left, top = max(min(x, image.width - width), 0), max(y - height, 0)
        pen.rectangle((left, top, left + width, top + height), colour)
        pen.text((left, top), text, "black", font)


def _colour(detection: Detection) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(detection.label * 0.618 % 1, 0.7, 1))
