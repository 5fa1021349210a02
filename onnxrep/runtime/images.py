"""From image files to what a model's input takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.graph import FLOATS, Model
from onnxrep.graph.infer import declared
from onnxrep.graph.storage import NUMPY_TYPES
from onnxrep.runtime.image_files import read_image
from onnxrep.runtime.pixels import Preprocessing, image_input, in_commas, is_trained_on_bgr

if TYPE_CHECKING:
    from PIL.Image import Image

Fit = Literal["letterbox", "crop", "stretch"]
FITTED = {"letterbox": "letterboxed", "crop": "cropped", "stretch": "stretched"}
LETTERBOX_GREY = 114
DETECTOR_SIDE, CLASSIFIER_SIDE = 640, 224  # for inputs of a dynamic size


def gives_vectors(model: Model) -> bool:
    """Whether each output describes the image as a whole, as a classifier's does: [N, C], or that with axes of 1."""
    shapes = [tensor.shape or declared(tensor.info)[1] for tensor in model.graph.outputs]
    return all(shape and len(shape) - shape[1:].count(1) <= 2 for shape in shapes)


def usual_fit(model: Model, stretch: bool = False) -> Fit:
    """A model that gives vectors gets a crop, and any other the whole image."""
    return "stretch" if stretch else "crop" if gives_vectors(model) else "letterbox"


def in_words(colours: str, mean: Sequence[float], std: Sequence[float]) -> str:
    """What is made of 8-bit pixels, and the range that they then have."""
    ends = (np.array([[0], [255]]) - mean) / std
    span, is_scaled = f"{ends.min():.3g} to {ends.max():.3g}", set(std) != {1}
    if not any(mean):
        return f"{colours} / {in_commas(std)}, from {span}" if is_scaled else f"{colours} from {span}"
    shifted = f"{colours} - {in_commas(mean)}"
    return f"({shifted}) / {in_commas(std)}, from {span}" if is_scaled else f"{shifted}, from {span}"


class Placement(NamedTuple):
    """An image's pixel (x, y) lies at (x * scale_x + left, y * scale_y + top) in the input."""

    scale_x: float
    scale_y: float
    left: float
    top: float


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
    is_assumed: bool = False  # nothing states the range, so it is taken to be 0 to 1
    resample: str = "bilinear"

    @staticmethod
    def of(
        model: Model, stated: Preprocessing | None = None, side: int | tuple[int, int] = DETECTOR_SIDE
    ) -> ImageInput:
        """`side` is for dynamic sizes. With no preprocessing stated or recorded, floats run from 0 to 1.

        The colours are those that the model's record implies. A swap that is only `stated` is not in the model yet.
        """
        tensor, axis = image_input(model)
        batch, *rest = tensor.shape or ()
        channels = rest.pop(axis - 1) or 0
        if channels not in (1, 3):
            raise OnnxrepError(f"the input {tensor.name!r} has {channels} channels, so it does not take images")
        steps, held = stated or Preprocessing(), Preprocessing.recorded(model)
        if held:
            steps = replace(held.restated(stated), mean=(0.0,), std=(1.0,))
        if tensor.dtype not in FLOATS:
            if steps.changes_values or steps.pixel_range == 1:
                raise OnnxrepError(f"the input {tensor.name!r} takes bytes, so its pixels go in as they are, 0 to 255")
            steps = Preprocessing(pixel_range=255)
        steps = replace(steps, swap_rb=is_trained_on_bgr(model) != bool(held and held.swap_rb))
        steps.require_channels(channels, tensor.name)
        height, width = (size or other for size, other in zip(rest, (side, side) if isinstance(side, int) else side))
        dtype, is_assumed = NUMPY_TYPES[tensor.dtype], steps.pixel_range is None
        return ImageInput(tensor.name, batch, channels, height, width, axis == 3, dtype, steps.for_levels(), is_assumed)

    @property
    def colours(self) -> str:
        return "grey" if self.channels == 1 else "BGR" if self.steps.swap_rb else "RGB"

    def __str__(self) -> str:
        values = in_words(self.colours, self.steps.mean, self.steps.std)
        return f"{self.width}x{self.height} ({self.resample}), as {values}"

    def shape(self, batch: int) -> list[int]:
        sides = [self.height, self.width]
        return [batch, *sides, self.channels] if self.channels_last else [batch, self.channels, *sides]

    def read(self, path: Path, fit: Fit, crop: float = 1.0) -> tuple[np.ndarray, Placement]:
        return self.prepare(read_image(path), fit, crop)

    def prepare(self, image: Image, fit: Fit, crop: float = 1.0) -> tuple[np.ndarray, Placement]:
        """One sample, without the batch axis.

        A letterbox shows the whole image. A crop fills the input from the middle, with the share `crop` of the most
        that could be shown. A stretch does both, and gives up the shape.
        """
        from PIL import Image

        resample = Image.Resampling[self.resample.upper()]
        scales = (self.width / image.width, self.height / image.height)
        scale = min(scales) if fit == "letterbox" else max(scales) / crop
        width, height = (max(round(size * scale), 1) for size in image.size)
        if fit == "stretch":
            width, height = self.width, self.height
        corner = (self.width - width) // 2, (self.height - height) // 2
        placement = Placement(width / image.width, height / image.height, *corner)
        if fit != "crop":
            canvas = Image.new("RGB", (self.width, self.height), (LETTERBOX_GREY,) * 3)
            canvas.paste(image.resize((width, height), resample), corner)
        else:
            x, y = -placement.left, -placement.top
            shown = (
                np.array([x, y, x + self.width, y + self.height]) * (image.size * 2) / (width, height, width, height)
            )
            canvas = image.resize((self.width, self.height), resample, tuple(shown)).convert("RGB")
        planes = np.atleast_3d(np.asarray(canvas if self.channels == 3 else canvas.convert("L"))).transpose(2, 0, 1)
        values = planes[:: -1 if self.steps.swap_rb else 1].astype(np.float32, order="C")
        values -= np.array(self.steps.mean, np.float32)[:, None, None]
        values /= np.array(self.steps.std, np.float32)[:, None, None]
        return np.ascontiguousarray(values.transpose(1, 2, 0) if self.channels_last else values, self.dtype), placement


class ImageSamples(Sequence[np.ndarray]):
    """Image files as a model's samples, each read when it is asked for."""

    def __init__(self, paths: Sequence[Path], form: ImageInput, fit: Fit, crop: float = 1.0) -> None:
        self.paths, self.form, self.fit, self.crop = paths, form, fit, crop

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:  # type: ignore[override]
        return self.form.read(self.paths[index], self.fit, self.crop)[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))
