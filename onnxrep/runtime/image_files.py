"""Finding image files, and reading them."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxrep.errors import OnnxrepError, first_line
from onnxrep.extras import needs_extra
from onnxrep.runtime.drawings import is_drawing

if TYPE_CHECKING:
    from PIL.Image import Image

_UNREADABLE = (".heic", ".heif", ".dng")  # trainers count them, so they are found, and refused by name
SUFFIXES = frozenset(
    (
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".mpo",
        ".png",
        ".bmp",
        ".webp",
        ".avif",
        ".jp2",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
    )
    + _UNREADABLE
)
_CONVERT = "convert the images to 8 bits in the way that the model's training did"


def find_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, without hidden files and `detect`'s drawings.

    Links are followed, as data sets are often linked.
    """
    found, visited = [], set()
    for root, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(root))
        unseen = (name for name in folders if os.path.realpath(os.path.join(root, name)) not in visited)
        folders[:] = sorted(name for name in unseen if name[0] != ".")
        images = (name for name in files if name[0] != "." and os.path.splitext(name)[1].lower() in SUFFIXES)
        found += [Path(root, name) for name in sorted(images)]
    return [path for path in found if not is_drawing(path)]


def list_images(folder: Path) -> list[Path]:
    """As `find_images`, for a folder that must hold some."""
    if not folder.is_dir():
        raise OnnxrepError(f"there is no folder {folder}")
    if not (found := find_images(folder)):
        raise OnnxrepError(f"there are no images in {folder}")
    return found


def read_image(path: Path, mode: str = "RGB", size: tuple[int, int] | None = None) -> Image:
    """Upright, as a viewer shows it; or as it is stored, if only that has the `size` which its labels state."""
    with needs_extra("eval"):
        from PIL import Image, ImageOps, UnidentifiedImageError
    if path.suffix.lower() in _UNREADABLE:
        raise OnnxrepError(f"cannot read the image {path}: convert {path.suffix} files to JPEG or PNG")
    try:
        with Image.open(path) as stored:
            is_narrowed = any(re.search(r"(RGB.?|LA);16", str(tile.args)) for tile in stored.tile)
            image = ImageOps.exif_transpose(stored)
            image = stored if image.size != size == stored.size else image
            if size and size != image.size:
                raise OnnxrepError(
                    f"{path} is {image.width}x{image.height}, but its labels are for {size[0]}x{size[1]}"
                )
            if is_narrowed:  # of 16-bit colour, Pillow keeps the high bytes
                _require_16_bits(int(np.asarray(image.convert("RGB")).max()) << 8 | 255)
            is_deep = image.mode[0] in "IF"
            return (Image.fromarray(_as_bytes(np.asarray(image))) if is_deep else image).convert(mode)
    except UnidentifiedImageError:
        deep = f", or has float or many channels; {_CONVERT}" if path.suffix.lower() in (".tif", ".tiff") else ""
        raise OnnxrepError(f"cannot read the image {path}: it is damaged or no image{deep}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OnnxrepError(f"cannot read the image {path}: {first_line(error)}") from None


def _as_bytes(levels: np.ndarray) -> np.ndarray:
    """A file does not say which of its values is white, so only the conventional ranges are read."""
    low, high = levels.min(), levels.max()
    if levels.dtype.kind == "f":
        if low >= 0 and high <= 1:
            return np.rint(levels * 255).astype(np.uint8)
        if low >= 0 and high <= 255 and (levels == np.rint(levels)).all():
            return levels.astype(np.uint8)
    elif low >= 0 and high < 1 << 16:
        _require_16_bits(int(high))
        return (levels >> 8).astype(np.uint8)
    raise ValueError(f"its values run from {low:g} to {high:g}, and it does not say which is white; {_CONVERT}")


def _require_16_bits(highest: int) -> None:
    if 0 < highest < 1 << 12:
        raise ValueError(f"it uses only {highest.bit_length()} of its 16 bits, and would be nearly black; {_CONVERT}")
