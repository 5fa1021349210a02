"""From image files to what a model's input takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from onnxrep.errors import OnnxrepError, first_line
from onnxrep.extras import needs_extra
from onnxrep.graph import Model
from onnxrep.graph.storage import NUMPY_TYPES
from onnxrep.preprocess import Preprocessing, image_input

if TYPE_CHECKING:
    from PIL.Image import Image

Fit = Literal["letterbox", "crop"]
SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"})
LETTERBOX_GREY = 114
UNIT_RANGE = Preprocessing(std=(255.0,))


def list_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, without hidden files."""
    if not folder.is_dir():
        raise OnnxrepError(f"there is no folder {folder}")
    files = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    found = sorted(path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts))
    if not found:
        raise OnnxrepError(f"there are no images in {folder}")
    return found


def read_image(path: Path, mode: str = "RGB") -> Image:
    """Upright, as a viewer shows it."""
    with needs_extra("eval"):
        from PIL import Image, ImageOps
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            return (image.point(lambda level: level / 257) if image.mode == "I;16" else image).convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OnnxrepError(f"cannot read the image {path}: {first_line(error)}") from None


class Placement(NamedTuple):
    """An image's pixel (x, y) lies at (x * scale_x + left, y * scale_y + top) in the input."""

    scale_x: float
    scale_y: float
    left: int
    top: int


@dataclass(frozen=True)
class ImageInput:
    """A model's image input, and what must be done to RGB pixels of 0 to 255 before they go in."""

    name: str
    batch: int | None
    channels: int
    height: int
    width: int
    channels_last: bool
    dtype: np.dtype
    steps: Preprocessing

    @staticmethod
    def of(model: Model, stated: Preprocessing | None = None, side: int = 640) -> ImageInput:
        """`side` is for dynamic sizes. With no preprocessing stated or recorded, pixels are divided by 255."""
        tensor, axis = image_input(model)
        batch, *rest = tensor.shape or ()
        channels = rest.pop(axis - 1) or 0
        if channels not in (1, 3):
            raise OnnxrepError(f"the input {tensor.name!r} has {channels} channels, so it does not take images")
        steps = stated or UNIT_RANGE
        if recorded := Preprocessing.recorded(model):
            recorded.require_same(stated)
            steps = Preprocessing(swap_rb=recorded.swap_rb)  # the swap is there for a camera's BGR
        steps.require_channels(channels, tensor.name)
        height, width = (size or side for size in rest)
        return ImageInput(tensor.name, batch, channels, height, width, axis == 3, NUMPY_TYPES[tensor.dtype], steps)

    def read(self, path: Path, fit: Fit) -> tuple[np.ndarray, Placement]:
        return self.prepare(read_image(path), fit)

    def prepare(self, image: Image, fit: Fit) -> tuple[np.ndarray, Placement]:
        """One sample, without the batch axis. A letterbox shows the whole image, and a crop fills the input."""
        from PIL import Image

        scale = (min if fit == "letterbox" else max)(self.width / image.width, self.height / image.height)
        width, height = (max(round(size * scale), 1) for size in image.size)
        left, top = (self.width - width) // 2, (self.height - height) // 2
        canvas = Image.new("RGB", (self.width, self.height), (LETTERBOX_GREY,) * 3)
        canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), (left, top))
        pixels = np.atleast_3d(np.asarray(canvas if self.channels == 3 else canvas.convert("L"), np.float32))
        mean, std = (np.array(numbers, np.float32) for numbers in (self.steps.mean, self.steps.std))
        values = (pixels[..., :: -1 if self.steps.swap_rb else 1] - mean) / std
        sample = np.ascontiguousarray(values if self.channels_last else values.transpose(2, 0, 1), self.dtype)
        return sample, Placement(width / image.width, height / image.height, left, top)


class ImageSamples(Sequence[np.ndarray]):
    """Image files as a model's samples, each read when it is asked for."""

    def __init__(self, paths: Sequence[Path], form: ImageInput, fit: Fit) -> None:
        self.paths, self.form, self.fit = paths, form, fit

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:  # type: ignore[override]
        return self.form.read(self.paths[index], self.fit)[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))
