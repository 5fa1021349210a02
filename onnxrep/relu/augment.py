"""New samples from the user's own. The original labels them, so they need not look real, only keep a fit general."""

from __future__ import annotations

import numpy as np

from onnxrep.relu.stream import Samples

BLEND_SHARE, MOST_BLEND = 0.25, 0.6
MOSAIC_SHARE = 0.2
SHIFT = 1 / 14  # of the side


def varied(samples: Samples, index: int, channel_axis: int | None, rng: np.random.Generator) -> np.ndarray:
    """`channel_axis` is that of one image. Any other kind of sample is only blended."""
    sample = samples[index]
    if sample.dtype.kind != "f":
        return sample
    if channel_axis is None:
        return _blended(sample, samples[int(rng.integers(len(samples)))], (), rng)

    def planes(index: int) -> np.ndarray:
        image, other = (np.moveaxis(samples[i], channel_axis, 0) for i in (index, int(rng.integers(len(samples)))))
        return _blended(image[..., :: rng.choice((1, -1))], other, (len(image), 1, 1), rng)

    image = planes(index)
    _, height, width = image.shape
    if rng.random() < MOSAIC_SHARE:
        tiles = [[planes(i)[:, ::2, ::2] for i in row] for row in rng.integers(len(samples), size=(2, 2))]
        image = np.block(tiles)[:, :height, :width]
    return np.moveaxis(_shifted(image, rng), 0, channel_axis)


def _blended(sample: np.ndarray, other: np.ndarray, shares: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """A share for each channel makes new colours, and stays within the input's range whatever that is."""
    if rng.random() >= BLEND_SHARE:
        return sample
    return sample + (other - sample) * rng.uniform(0, MOST_BLEND, shares).astype(sample.dtype)


def _shifted(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    _, height, width = image.shape
    down, right = (round(side * SHIFT * rng.uniform(-1, 1)) for side in (height, width))
    padded = np.pad(image, [(0, 0), (max(down, 0), max(-down, 0)), (max(right, 0), max(-right, 0))], "edge")
    return padded[:, max(-down, 0) :, max(-right, 0) :][:, :height, :width]
