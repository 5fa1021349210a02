"""For each channel of an activation: the values that it takes where they matter, and what a constant error costs."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxrep.fit.relu.slopes import Slopes
from onnxrep.ops.activation import Activation

KNEES = np.arange(-4, 4.01, 1 / 16)  # the edges of the bins; no curve bends much beyond them
ROWS = 128  # from each feed
EVEN_SHARE = 0.2  # of the weight goes to all places alike, and the rest by the square of the gradient


class Profile:
    """Arrays have the channels last."""

    def __init__(self, activation: Activation, channels: int) -> None:
        self.activation, self.feeds = activation, 0
        self.lowest, self.highest = np.full(channels, np.inf), np.full(channels, -np.inf)
        self._sums = np.zeros((2, 5, len(KNEES) + 1, channels))  # unweighted, and by the gradient
        self._power = np.zeros(channels)
        self._steady: np.ndarray | float = 0.0

    def add(self, found: Slopes, rng: np.random.Generator) -> None:
        inputs, gradient, self.feeds = found.inputs, found.gradient, self.feeds + 1
        self._power += np.einsum("pc,pc->c", gradient, gradient)
        totals = np.stack([gradient.sum(0), *found.absorbed], -1, dtype=float)
        self._steady += totals[:, :, None] * totals[:, None]
        rows = rng.choice(len(inputs), min(ROWS, len(inputs)), replace=False)
        x, channels = inputs[rows].astype(float), inputs.shape[1]
        self.lowest, self.highest = np.minimum(self.lowest, x.min(0)), np.maximum(self.highest, x.max(0))
        y, bins = self.activation.apply(x), ((x - KNEES[0]) / (KNEES[1] - KNEES[0]) + 1).clip(0, len(KNEES))
        places = (np.nan_to_num(bins).astype(int) * channels + np.arange(channels)).ravel()
        squares = np.square(gradient[rows], dtype=float)
        for plain, weighted, term in zip(*self._sums.reshape(2, 5, -1), (np.ones_like(x), x, x * x, y, x * y)):
            np.add.at(plain, places, term.ravel())
            np.add.at(weighted, places, (term * squares).ravel())

    @property
    def moments(self) -> np.ndarray:
        """Each bin's share of the means of 1, x, xx, y and xy."""
        plain, weighted = np.nan_to_num(self._sums / self._sums[:, :1].sum(2, keepdims=True))
        mixed = EVEN_SHARE * plain + (1 - EVEN_SHARE) * weighted
        return mixed / mixed[0].sum(0)

    @property
    def sensitivity(self) -> np.ndarray:
        """The square error at the ends, for noise of unit variance."""
        return self._power / self.feeds

    @property
    def offset_cost(self) -> np.ndarray:
        """How many times worse than such noise a constant error is, once the next biases have made up for it.

        They cannot where a layer pads with zeros, or a gate multiplies the constant.
        """
        assert isinstance(self._steady, np.ndarray)
        own, shared, absorbed = self._steady[:, 0, 0], self._steady[:, 1:, :1], self._steady[:, 1:, 1:]
        damped = absorbed + (1e-6 * absorbed + 1e-30) * np.eye(absorbed.shape[1])
        left = own - (np.linalg.solve(damped, shared) * shared).sum((1, 2))
        return np.nan_to_num(left.clip(0) / (self._power + 1e-30))


def profiles(slopes: Iterable[Slopes], seed: int) -> dict[str, Profile]:
    found: dict[str, Profile] = {}
    rng = np.random.default_rng(seed)
    for each in slopes:
        if each.name not in found:
            found[each.name] = Profile(each.activation, each.inputs.shape[1])
        found[each.name].add(each, rng)
    return found
