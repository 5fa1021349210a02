"""Putting a user's preprocessing into the model, where the merging passes fold what they can of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxrep.errors import OnnxrepError, Refusal
from onnxrep.graph import FLOATS, Draft, Model, Tensor
from onnxrep.graph.edit import insert_after_input
from onnxrep.options import Options


@dataclass(frozen=True)
class Preprocessing:
    """The network wants `(swap(pixels) - mean) / std`, so `mean` and `std` are in the network's channel order."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    swap_rb: bool = False

    @staticmethod
    def stated(mean: Any = None, std: Any = None, swap_rb: bool = False) -> Preprocessing | None:
        """From the user's options, or None if there are none."""
        if mean is None and std is None and not swap_rb:
            return None
        found = Preprocessing(_numbers(mean, 0, "mean"), _numbers(std, 1, "std"), swap_rb)
        if 0 in found.std:
            raise OnnxrepError("--std cannot be zero")
        return found

    @staticmethod
    def asked(options: Options) -> Preprocessing | None:
        return Preprocessing.stated(options.mean, options.std, options.swap_rb)

    @staticmethod
    def recorded(model: Model) -> Preprocessing | None:
        """What an earlier run put into the model, which therefore takes plain pixels."""
        entry = model.record.get("preprocessing")
        try:
            return entry and Preprocessing.stated(entry["mean"], entry["std"], entry["swap_rb"])
        except (KeyError, TypeError):
            raise OnnxrepError("the preprocessing in the model's metadata is damaged") from None

    @property
    def takes_levels(self) -> bool:
        """Whether it is meant for pixels of 0 to 255, rather than of 0 to 1."""
        return max(map(abs, (*self.mean, *self.std))) > 1

    def require_same(self, stated: Preprocessing | None) -> None:
        if stated not in (None, self):
            raise OnnxrepError(
                f"the model already holds other preprocessing (mean {list(self.mean)}, std {list(self.std)}, "
                f"swap {'on' if self.swap_rb else 'off'}); start from the original export"
            )

    def require_channels(self, channels: int, name: str) -> None:
        if any(len(values) not in (1, channels) for values in (self.mean, self.std)):
            raise OnnxrepError(f"--mean and --std take one number or {channels}, one for each channel of {name!r}")
        if self.swap_rb and channels not in (3, 4):
            raise OnnxrepError(f"--swap-rb needs 3 or 4 channels, and {name!r} has {channels}")


def _numbers(values: float | Sequence[float] | None, default: float, name: str) -> tuple[float, ...]:
    try:
        array = np.array(default if values is None else values, np.float64).ravel()
    except (ValueError, TypeError):
        array = np.empty(0)
    if not array.size or not np.isfinite(array).all():
        raise OnnxrepError(f"--{name} takes one finite number, or one for each channel")
    return tuple(array[:1].tolist() if (array == array[0]).all() else array.tolist())


def image_input(model: Model) -> tuple[Tensor, int]:
    """The model's one image input and its channel axis."""
    images = [tensor for tensor in model.graph.inputs if tensor.rank == 4 and tensor.dtype in FLOATS]
    if len(images) != 1:
        raise OnnxrepError(f"this needs a model with one image input (4-D, float), and this one has {len(images)}")
    image = images[0]
    assert image.shape is not None
    second, last = image.shape[1], image.shape[3]
    is_last = second is None or (last is not None and last <= 4 < second)
    if image.shape[3 if is_last else 1] is None:
        raise OnnxrepError(f"the number of channels of the input {image.name!r} is unknown")
    return image, 3 if is_last else 1


def insert_preprocessing(model: Model, steps: Preprocessing) -> None:
    if already := Preprocessing.recorded(model):
        already.require_same(steps)
        model.notes.append("The model already holds this preprocessing, so it was not applied again.")
        return
    image, axis = image_input(model)
    channels = (image.shape or ())[axis] or 0
    steps.require_channels(channels, image.name)
    order = np.array([2, 1, 0, 3][:channels] if steps.swap_rb else range(channels), np.int64)
    shape = [channels if i == axis else 1 for i in range(4)]
    mean, std = (np.broadcast_to(values, channels)[order].reshape(shape) for values in (steps.mean, steps.std))
    new, result = Draft(model.graph), image
    try:
        # The mean goes first, because it alone cannot pass a padded convolution.
        result = new.op("Add", result, -mean) if mean.any() else result
        result = new.op("Mul", result, 1 / std) if (std != 1).any() else result
    except Refusal as refusal:
        raise OnnxrepError(f"cannot apply --mean and --std: {refusal}") from None
    result = new.op("Gather", result, order, axis=axis) if steps.swap_rb else result
    if new.nodes:
        insert_after_input(new, image, result)
    model.record["preprocessing"] = {"mean": list(steps.mean), "std": list(steps.std), "swap_rb": steps.swap_rb}
    model.notes.append(f"The input {image.name!r} now takes pixels before preprocessing.")
