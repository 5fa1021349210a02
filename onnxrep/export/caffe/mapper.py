"""The mapper's side of the work: what it does to pixels, its config, and the samples that it quantizes by."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model, Tensor
from onnxrep.options import Options, StrPath
from onnxrep.runtime.calibration import calibration_samples
from onnxrep.runtime.image_files import list_images
from onnxrep.runtime.images import ImageInput, in_words, usual_fit
from onnxrep.runtime.pixels import Preprocessing
from onnxrep.runtime.response import require_plausible_range

LARGEST_DIVISOR = 4000.0  # data_scale must be over 1 / 4096
LARGEST_BATCH = 256
MOST_FEATURE_ROWS = 50


@dataclass(frozen=True)
class Pixels:
    """The mapper gives the network `(pixel - mean) / divisor`. The board's pixels are BGR, and so is `mean`."""

    mean: tuple[float, ...]  # for each channel
    divisor: float
    swap: bool  # the lowered model takes RGB, so the Caffe network must turn the channels round

    def __str__(self) -> str:
        return in_words("grey" if len(self.mean) == 1 else "BGR", self.mean, [self.divisor])

    def applied(self, pixels: np.ndarray) -> np.ndarray:
        """The lowered model's input for the board's pixels."""
        values = (pixels - np.reshape(self.mean, (-1, 1, 1))) / self.divisor
        return np.ascontiguousarray(values[:, ::-1] if self.swap else values, np.float32)

    def read(self, path: Path, model: Model) -> np.ndarray:
        """An image as the network's input takes it on the board."""
        form = replace(ImageInput.of(model), steps=Preprocessing(swap_rb=True), dtype=np.dtype(np.float32))
        return form.read(path, usual_fit(model))[0].astype(np.uint8)


def share_preprocessing(model: Model, options: Options, trained_on_bgr: bool) -> tuple[Pixels | None, Options]:
    """What the mapper does, and the options that put the rest into the network. None for inputs that are no image.

    The mapper has a mean for each channel but one scale, so only a swap and unequal scales go into the weights.
    """
    shape = (model.graph.inputs[0].shape or ()) if len(model.graph.inputs) == 1 else ()
    channels = shape[1] if len(shape) == 4 else None
    if trained_on_bgr and channels != 3:
        raise OnnxrepError("--bgr needs a model with one input of three channels")
    if channels is None or channels not in (1, 3):
        return None, options
    stated = Preprocessing.asked(options)
    form = ImageInput.of(model, stated)
    require_plausible_range(model, form)
    steps = form.steps
    swap = channels == 3 and steps.swap_rb == bool(trained_on_bgr)
    if Preprocessing.recorded(model):
        return Pixels((0.0,) * channels, steps.std[0], swap), options
    if stated and options.fits:  # these run the model on pixels, so it must hold all
        return Pixels((0.0,) * channels, 1.0 if stated.takes_levels else 255.0, swap), options
    divisor = min(max(map(abs, steps.std)), LARGEST_DIVISOR)
    rest = [std / divisor for std in steps.std]
    mean = tuple(np.resize(steps.mean, channels).tolist()[:: 1 if trained_on_bgr else -1])
    std, unit = (None, None) if rest == [1] else (rest, 1)
    return Pixels(mean, divisor, swap), replace(options, mean=None, std=std, pixel_range=unit)


def config(name: str, inputs: Sequence[Tensor], pixels: Pixels | None, lists: Sequence[str]) -> dict[str, bytes]:
    """The config, and the mean file if it needs one. Their paths are relative, so the mapper runs in their folder."""
    mean_file = f"{name}.mean.txt" if pixels and any(pixels.mean) else None
    if (batch := (inputs[0].shape or (1,))[0] or 1) > LARGEST_BATCH:
        raise OnnxrepError(f"the batch is {batch}, and the mapper's limit is {LARGEST_BATCH}; export a smaller one")
    entries: list[tuple[str, object]] = [
        ("prototxt_file", f"./{name}.prototxt"),
        ("caffemodel_file", f"./{name}.caffemodel"),
        ("instruction_name", f"./{name}"),
        ("net_type", 0),
        ("batch_num", batch),
        ("compile_mode", 0),
        ("is_simulation", 0),
    ]
    for samples in lists:  # the mapper wants these once for each input
        entries += [
            ("image_list", f"./{samples}"),
            ("image_type", 1 if pixels else 0),
            ("norm_type", 5 if mean_file else 3 if pixels else 0),
            ("mean_file", f"./{mean_file}" if mean_file else "null"),
        ]
    if pixels:
        # RGB_order is read both as the order fed and as the order after conversion. Only BGR is right under both.
        scale = np.format_float_positional(np.float32(1 / pixels.divisor), trim="0")
        entries += [("data_scale", scale), ("RGB_order", "BGR")]
    files = {f"{name}.cfg": "".join(f"[{key}] {value}\n" for key, value in entries).encode()}
    if pixels and mean_file:
        files[mean_file] = "".join(f"{mean:.9g}\n" for mean in pixels.mean).encode()
    return files


def image_list(folder: StrPath) -> tuple[list[Path], bytes]:
    images = [Path(os.path.abspath(path)) for path in list_images(Path(folder))]
    lines = [os.fsencode(path) for path in images]
    if broken := [path for path, line in zip(images, lines) if len(line.splitlines()) > 1]:
        raise OnnxrepError(f"the mapper's list cannot hold {str(broken[0])!r}, whose path has a line break")
    return images, b"".join(line + b"\n" for line in lines)


def feature_rows(data: StrPath | np.ndarray, model: Model, stated: Preprocessing | None) -> bytes:
    """For an input that is no image, the mapper reads one sample a line, as numbers."""
    stream = io.BytesIO()
    for sample in islice(calibration_samples(data, model, stated), MOST_FEATURE_ROWS):
        np.savetxt(stream, sample.reshape(1, -1), "%.7g")
    return stream.getvalue()
