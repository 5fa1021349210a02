"""Sharing the user's samples between the quantizer and the trial of what it made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import islice

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.export.rknn.feeding import Pixels
from onnxrep.graph import Model
from onnxrep.options import Options
from onnxrep.progress import track
from onnxrep.runtime.calibration import samples_for
from onnxrep.runtime.images import ImageSamples
from onnxrep.runtime.pixels import Preprocessing

MOST_CALIBRATING, MOST_HELD_OUT = 100, 100
MOST_FITTING_BYTES = 3 << 29
FITTED = {"letterbox": "letterboxed", "crop": "cropped", "stretch": "stretched"}


@dataclass(frozen=True)
class Shares:
    """Samples for the result's input. None that is held out, and no copy of one, is among the others."""

    fitting: np.ndarray  # for --relu and --int8
    held_out: np.ndarray

    @property
    def calibrating(self) -> np.ndarray:
        return self.fitting[:MOST_CALIBRATING]


def share_samples(model: Model, options: Options, pixels: Pixels | None, fits: bool) -> tuple[Shares, Pixels | None]:
    """Also the pixels, or None if the samples are an array that shows the input to take other numbers."""
    stated, said = Preprocessing.asked(options), len(model.notes)
    source = samples_for(options, model, stated)
    if pixels and isinstance(source, ImageSamples):
        source.form = replace(source.form, steps=pixels.source_steps)
        model.notes[said:] = [
            f"The images of --calibrate were {FITTED[source.fit]}, and reached the network at {source.form}."
        ]
    elif pixels and not pixels.can_give(source):
        if stated or pixels.swap or Preprocessing.recorded(model):
            raise OnnxrepError(
                f"the array given to --calibrate runs from {np.min(source):.3g} to {np.max(source):.3g}, and must hold "
                f"what the model takes: {pixels}"
            )
        pixels = None
    most = max(MOST_CALIBRATING, MOST_FITTING_BYTES // max(source[0].nbytes, 1) if fits else 0)
    order = np.random.default_rng(0).permutation(len(source))[: most + MOST_HELD_OUT]
    samples = np.empty((len(order), *source[0].shape), source[0].dtype)
    count = 0
    for count, sample in enumerate(_distinct(source, order), 1):
        samples[count - 1] = pixels.swapped(sample) if pixels else sample
    if count < 2:
        raise OnnxrepError("--calibrate needs 2 different samples or more, to calibrate on some and try the others")
    held = min(max(count // 4, count - most, 1), MOST_HELD_OUT)
    return Shares(samples[held:count], samples[:held]), pixels


def _distinct(source: Sequence[np.ndarray], order: np.ndarray) -> Iterator[np.ndarray]:
    seen = set()
    for sample in (source[index] for index in track(order, "Reading the samples")):
        if (digest := blake2b(sample.tobytes()).digest()) not in seen:
            seen.add(digest)
            yield sample


def batches(samples: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """The last is filled up with its own last sample."""
    stream = iter(samples)
    while part := list(islice(stream, size)):
        yield np.stack(part + part[-1:] * (size - len(part)))
