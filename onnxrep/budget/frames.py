"""The user's samples at other sizes of the input, and the sizes that are worth a try."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxrep.extras import needs_extra
from onnxrep.runtime.image_files import read_image
from onnxrep.runtime.images import ImageSamples, Placement

Sides = tuple[int, int]  # height and width
LEAST_SAVING = 0.045  # of the pixels, from one size to the next
SAME_SCALE = 0.015  # a logarithm
MOST_MEASURED = 64  # images
MOST_SHIFT = 1 / 40  # of the longer side: at 640, half of the usual coarsest stride


class View(NamedTuple):
    sample: np.ndarray
    placement: Placement  # of the photograph as it was
    photograph: tuple[int, int]  # its width and height


class Frames:
    """`sides` are None unless the samples are photographs. Where a size is asked for, None stands for their own."""

    def __init__(self, samples: Sequence[np.ndarray], channel_axis: int | None) -> None:
        self.samples, self.channel_axis, self.sides = samples, channel_axis, None
        if channel_axis is not None:
            height, width = np.delete(samples[0].shape, channel_axis).tolist()
            self.sides = height, width

    def at(self, sides: Sides | None) -> Sequence[np.ndarray]:
        samples = self.samples
        if sides is None or self.channel_axis is None:
            return samples
        if isinstance(samples, ImageSamples):
            form = replace(samples.form, height=sides[0], width=sides[1])
            return ImageSamples(samples.paths, form, samples.fit, samples.crop)
        return _Resampled(samples, self.channel_axis, sides)

    def photograph(self, index: int) -> tuple[int, int]:
        """Its width and height."""
        if isinstance(self.samples, ImageSamples):
            return read_image(self.samples.paths[index]).size
        height, width = self.sides or (1, 1)
        return width, height

    def views(self, index: int, sides: Sides | None, count: int) -> Iterator[View]:
        """The sample, and then its photograph shifted, and mirrored every other time. They are alike at any size."""
        samples, rng = self.at(sides), np.random.default_rng(index)
        if self.channel_axis is None:
            yield View(samples[index], Placement(1, 1, 0, 0), (1, 1))
            return
        if isinstance(samples, ImageSamples):
            pixels = np.asarray(read_image(samples.paths[index]))
        else:
            pixels = np.moveaxis(self.samples[index], self.channel_axis, -1)
        height, width = pixels.shape[:2]
        reach = round(max(height, width) * MOST_SHIFT)
        for view in range(count):
            (right, down), way = rng.integers(-reach, reach + 1, 2) * bool(view), -1 if view % 2 else 1
            moved = pixels.take(np.arange(height) - down, 0, mode="clip")
            moved = moved.take((np.arange(width) - right).clip(0, width - 1)[::way], 1)
            sample, (across, along, left, top) = self._fed(moved, samples, sides)
            left += across * (right if way > 0 else width - right)
            yield View(sample, Placement(way * across, along, left, top + along * down), (width, height))

    def _fed(
        self, pixels: np.ndarray, samples: Sequence[np.ndarray], sides: Sides | None
    ) -> tuple[np.ndarray, Placement]:
        if isinstance(samples, ImageSamples):
            from PIL import Image

            return samples.form.prepare(Image.fromarray(pixels), samples.fit, samples.crop)
        axis, (height, width) = self.channel_axis or 0, sides or pixels.shape[:2]
        sample = np.ascontiguousarray(np.moveaxis(pixels, -1, axis))
        placement = Placement(width / pixels.shape[1], height / pixels.shape[0], 0, 0)
        return _Resampled([sample], axis, sides)[0] if sides else sample, placement

    @cached_property
    def _shown(self) -> np.ndarray:
        """The heights and widths of what must fit into the input."""
        samples = self.samples
        if not isinstance(samples, ImageSamples) or samples.fit == "crop":
            return np.array([self.sides])
        return np.array([read_image(path).size[::-1] for path in samples.paths[:: -(-len(samples) // MOST_MEASURED)]])

    @property
    def enlargement(self) -> float:
        """Of the photographs, as they go into the original."""
        return float(np.median((np.array(self.sides) / self._shown).min(1)))

    def detail(self, sides: Sides) -> float:
        """The logarithm of the photographs' scale at this size, beside the original's. 0 if only a border went."""
        new, old = (np.log(np.array(each) / self._shown) for each in (sides, self.sides))
        is_stretched = isinstance(self.samples, ImageSamples) and self.samples.fit == "stretch"
        return float((new.min(1) - old.min(1)).mean() + is_stretched * (new - old).mean())

    def next_smaller(self, last: Sides, step: int) -> Sides | None:
        """Of the sizes with fewer pixels, the least of those that keep about the most detail."""
        assert self.sides
        heights, widths = (range(side, max(side // 5, step - 1), -step) for side in self.sides)
        most = (1 - LEAST_SAVING) * last[0] * last[1]
        details = {(h, w): self.detail((h, w)) for h in heights for w in widths if h * w <= most}
        best = max(details.values(), default=0)
        near = [sides for sides, detail in details.items() if detail >= best - SAME_SCALE]
        return min(near, key=lambda sides: (sides[0] * sides[1], -details[sides]), default=None)


class _Resampled(Sequence[np.ndarray]):
    def __init__(self, samples: Sequence[np.ndarray], channel_axis: int, sides: Sides) -> None:
        self._samples, self._channel_axis, self._sides = samples, channel_axis, sides

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> np.ndarray:  # type: ignore[override]
        with needs_extra("eval"):
            from PIL import Image
        sample = self._samples[index]
        planes = map(Image.fromarray, np.moveaxis(sample, self._channel_axis, 0).astype(np.float32))
        resized = [np.asarray(each.resize(self._sides[::-1], Image.Resampling.BILINEAR)) for each in planes]
        values = np.stack(resized, self._channel_axis)
        return (values if sample.dtype.kind == "f" else np.rint(values)).astype(sample.dtype)
