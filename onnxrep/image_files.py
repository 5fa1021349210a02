"""Finding image files, and reading them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxrep.errors import OnnxrepError, first_line
from onnxrep.extras import needs_extra

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"})


def find_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, without hidden files. Links are followed, as data sets are often linked."""
    found, visited = [], set()
    for root, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(root))
        unseen = (name for name in folders if os.path.realpath(os.path.join(root, name)) not in visited)
        folders[:] = sorted(name for name in unseen if name[0] != ".")
        images = (name for name in files if name[0] != "." and os.path.splitext(name)[1].lower() in SUFFIXES)
        found += [Path(root, name) for name in sorted(images)]
    return found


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
        from PIL import Image, ImageOps
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            image = stored if image.size != size == stored.size else image
            if size and size != image.size:
                raise OnnxrepError(
                    f"{path} is {image.width}x{image.height}, but its labels are for {size[0]}x{size[1]}"
                )
            is_deep = image.mode in ("I", "I;16", "I;16B", "I;16L")
            return (Image.fromarray(np.asarray(image, np.float32) / 257) if is_deep else image).convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OnnxrepError(f"cannot read the image {path}: {first_line(error)}") from None
