"""What the board feeds the built model, and the samples that stand in for that."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import onnx

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model
from onnxrep.options import Options
from onnxrep.runtime.images import ImageInput, in_words
from onnxrep.runtime.pixels import Preprocessing, image_input
from onnxrep.runtime.response import require_plausible_range

_SLACK = 1  # in levels, for samples that were rounded


@dataclass(frozen=True)
class Pixels:
    """The board feeds 8-bit pixels in the order `colours`, and the runtime makes `(pixel - mean) / std` of them.

    That costs no layer, so only a swap of red and blue goes into the model: `swap` says that this run puts one in.
    """

    colours: str
    mean: tuple[float, ...]  # for each channel that is fed
    std: tuple[float, ...]
    swap: bool
    channels_last: bool  # in the ONNX model

    def __str__(self) -> str:
        mean, std = (values[:1] if len(set(values)) == 1 else values for values in (self.mean, self.std))
        return in_words(self.colours, mean, std)

    @property
    def config(self) -> dict[str, Any]:
        return {"mean_values": [self.mean], "std_values": [self.std]}

    @property
    def source_steps(self) -> Preprocessing:
        """From an image to what the source model takes."""
        order = -1 if self.swap else 1
        return Preprocessing(self.mean[::order], self.std[::order], (self.colours == "BGR") != self.swap, 255)

    def swapped(self, values: np.ndarray) -> np.ndarray:
        """From what the source takes to what the result does."""
        return np.flip(values, -1 if self.channels_last else -3) if self.swap else values

    def levels(self, values: np.ndarray) -> np.ndarray:
        """The pixels that give these values at the result's input, in planes."""
        planes = np.moveaxis(values, -1, -3) if self.channels_last else values
        return (planes * _planar(self.std) + _planar(self.mean)).astype(np.float32)

    def values(self, levels: np.ndarray) -> np.ndarray:
        planes = (levels - _planar(self.mean)) / _planar(self.std)
        return np.ascontiguousarray(np.moveaxis(planes, -3, -1) if self.channels_last else planes, np.float32)

    def can_give(self, samples: Sequence[np.ndarray]) -> bool:
        """Whether these samples of the source's were made from pixels."""
        levels = (self.levels(self.swapped(each)) for each in samples)
        return all(each.min() >= -_SLACK and each.max() <= 255 + _SLACK for each in levels)


def _planar(values: Sequence[float]) -> np.ndarray:
    return np.array(values, np.float32).reshape(-1, 1, 1)


def pixels_of(model: Model, options: Options, trained_on_bgr: bool) -> Pixels | None:
    """None for a model that does not take one image. The board feeds RGB, unless the user asks for a swap."""
    try:
        image, axis = image_input(model)
        channels = (image.shape or ())[axis] if len(model.graph.inputs) == 1 else None
    except OnnxrepError:
        channels = None
    if trained_on_bgr and channels != 3:
        raise OnnxrepError("--bgr needs a model with one input of three channels")
    if channels not in (1, 3):
        return None
    form, recorded = ImageInput.of(model, Preprocessing.asked(options)), Preprocessing.recorded(model)
    if options.calibrate is None or not is_array(options.calibrate):
        require_plausible_range(model, form)
    swap = not recorded and bool(form.steps.swap_rb or trained_on_bgr)
    takes_bgr = (swap or form.steps.swap_rb) != bool(trained_on_bgr)
    mean, std = (
        tuple(np.resize(values, form.channels).tolist())[:: -1 if swap else 1]
        for values in (form.steps.mean, form.steps.std)
    )
    return Pixels("grey" if channels == 1 else "BGR" if takes_bgr else "RGB", mean, std, swap, form.channels_last)


def is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) or os.path.isfile(data)


def without_preprocessing(options: Options, pixels: Pixels | None) -> Options:
    """The options, less what the runtime does."""
    return replace(options, mean=None, std=None, pixel_range=None, swap_rb=pixels.swap) if pixels else options


def with_planar_input(model: onnx.ModelProto) -> onnx.ModelProto:
    """The compiler takes every image input to be NCHW, whatever its sizes, and has the board feed it as NHWC."""
    graph = model.graph
    image, taken = graph.input[0], {name for node in graph.node for name in (*node.input, *node.output)}
    inner, image.name = image.name, next(name for n in count() if (name := f"{image.name}_{n}") not in taken)
    batch, height, width, channels = (size.dim_value for size in image.type.tensor_type.shape.dim)
    for size, value in zip(image.type.tensor_type.shape.dim, (batch, channels, height, width)):
        size.dim_value = value
    graph.node.insert(0, onnx.helper.make_node("Transpose", [image.name], [inner], perm=[0, 2, 3, 1]))
    return model
