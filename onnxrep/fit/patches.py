"""The rows of a layer's regression: the patches of its input, at some of its places."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxrep.ops.linear import Linear


def patches(layer: Linear, source: np.ndarray) -> np.ndarray:
    """A view as [batch, *output places, channels, *taps]."""
    if not layer.axes:
        return source
    axes, both = layer.axes, (slice(None),) * 2
    padded = np.zeros((*source.shape[:2], *(a.before + n + a.after for a, n in zip(axes, source.shape[2:]))), "f")
    padded[(*both, *(slice(a.before, a.before + n) for a, n in zip(axes, source.shape[2:])))] = source
    windows = sliding_window_view(padded, [a.span for a in axes], tuple(range(2, source.ndim)))
    steps = [a.stride for a in axes] + [a.dilation for a in axes]
    return np.moveaxis(windows[(*both, *(slice(None, None, n) for n in steps))], 1, len(axes) + 1)


def some_places(shape: tuple[int, ...], most: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    size = int(np.prod(shape))
    return np.unravel_index(np.arange(size) if size <= most else rng.choice(size, most, replace=False), shape)
