"""New samples from the user's own. The original labels them, so they need not look real, only keep a fit general."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from onnxrep.fit.samples import Samples

BLEND_SHARE, MOST_BLEND = 0.5, 0.6
RECOLOUR_SHARE = 0.5
CONTRAST_SHARE, MOST_CONTRAST = 0.5, 2.5
MOSAIC_SHARE, PATCH_SHARE = 0.3, 0.5
SMALLEST_SCENE = 64  # pixels; a smaller image shows one thing in one way, and is only mirrored and shifted
SHIFT = 1 / 14  # of the side


class Varied(Sequence[np.ndarray]):
    """Seeded variations of each sample in turn, as good as endless. They stay within the samples' range of values.

    `channel_axis` is that of one image; any other kind of sample is only blended. The share `scenes` of the images
    is recoloured and mixed with others, and the rest is shifted.
    """

    def __init__(self, samples: Samples, channel_axis: int | None, scenes: float = 1.0) -> None:
        self._samples, self._channel_axis, self._scenes = samples, channel_axis, scenes
        some = [samples[index] for index in range(min(len(samples), 32))]
        self._range = min(map(np.min, some)), max(map(np.max, some))

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> np.ndarray:  # type: ignore[override]
        sample, rng = self._samples[index % len(self._samples)], np.random.default_rng(index)
        if sample.dtype.kind != "f":
            return sample
        if self._channel_axis is None:
            return _blended(sample, self._any(rng), (), rng)
        image = _mirrored(np.moveaxis(sample, self._channel_axis, 0), rng)
        is_scene = min(image.shape[1:]) >= SMALLEST_SCENE and rng.random() < self._scenes
        return np.moveaxis((self._scene if is_scene else _shifted)(image, rng), 0, self._channel_axis)

    def _any(self, rng: np.random.Generator) -> np.ndarray:
        sample = self._samples[int(rng.integers(len(self._samples)))]
        return sample if self._channel_axis is None else _mirrored(np.moveaxis(sample, self._channel_axis, 0), rng)

    def _scene(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        _, height, width = image.shape
        if rng.random() < MOSAIC_SHARE:
            tiles = [[self._recoloured(self._any(rng), rng)[:, ::2, ::2] for _ in range(2)] for _ in range(2)]
            return np.block(tiles)[:, :height, :width]
        image = self._recoloured(image, rng).copy()
        if rng.random() < PATCH_SHARE:
            top, left = rng.integers((height // 2, width // 2))
            patch = np.s_[:, top : top + height // 2, left : left + width // 2]
            image[patch] = self._any(rng)[patch]
        if rng.random() < CONTRAST_SHARE:
            mean = image.mean((1, 2), keepdims=True)
            image = np.clip(mean + (image - mean) * rng.uniform(1, MOST_CONTRAST), *self._range)
        return image

    def _recoloured(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A blend with a share for each channel makes colours even from grey images."""
        image = _blended(image, self._any(rng), (len(image), 1, 1), rng)
        return rng.permutation(image) if rng.random() < RECOLOUR_SHARE else image


def _mirrored(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return image[..., ::-1] if rng.random() < 0.5 else image


def _blended(sample: np.ndarray, other: np.ndarray, shares: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if rng.random() >= BLEND_SHARE:
        return sample
    return sample + (other - sample) * rng.uniform(0, MOST_BLEND, shares).astype(sample.dtype)


def _shifted(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    _, height, width = image.shape
    down, right = (round(side * SHIFT * rng.uniform(-1, 1)) for side in (height, width))
    padded = np.pad(image, [(0, 0), (max(down, 0), max(-down, 0)), (max(right, 0), max(-right, 0))], "edge")
    return padded[:, max(-down, 0) :, max(-right, 0) :][:, :height, :width]
