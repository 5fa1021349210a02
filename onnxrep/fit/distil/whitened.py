"""Adam in coordinates in which a layer's inputs are white and its outputs have unit spread.

A merged network has no batch norms left to even out its scales, so no one learning rate suits its raw weights. Here
the rate is the share of its spread by which one step moves a layer's output.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from onnxrep.fit.distil.interpreter import as_array, as_tensor
from onnxrep.fit.patches import patches, some_places
from onnxrep.fit.weights import Weights
from onnxrep.ops.linear import Linear

WIDEST = 1300  # inputs; those of a wider layer are only centred and scaled
DAMPING, FLOOR = 0.1, 0.05
MOMENTUM, MEMORY = 0.9, 0.99
ROWS = 512  # from each batch


class WhitenedLayer:
    """Call `observe` on a few batches, then `whiten`, then `step` after each backward pass."""

    def __init__(self, layer: Linear, start: Weights, device: torch.device) -> None:
        self.layer = layer
        self._width = start.kernel[0].size
        self._is_full = self._width <= WIDEST
        self._rows = 0
        self._sums: list[Tensor] = []
        self.kernel, self.bias = (as_tensor(values, device).requires_grad_() for values in start)
        groups, self._steps = self.layer.groups, 0
        self._first, self._second = torch.zeros(2, groups, len(start.bias) // groups, self._width + 1, device=device)

    @property
    def weights(self) -> Weights:
        return Weights(as_array(self.kernel).copy(), as_array(self.bias).copy())

    def observe(self, source: np.ndarray, output: np.ndarray, rng: np.random.Generator) -> None:
        outputs = np.moveaxis(output, self.layer.channel_axis, -1)
        chosen = some_places(outputs.shape[:-1], ROWS, rng)
        x, y = (
            torch.tensor(rows.reshape(len(rows), self.layer.groups, -1)).transpose(0, 1).double()
            for rows in (patches(self.layer.axes, source, chosen).T, outputs[chosen])
        )
        sums = [x.sum(1), x.square().sum(1), y.sum(1), y.square().sum(1), *([x.mT @ x] if self._is_full else [])]
        self._sums = [old + new for old, new in zip(self._sums, sums)] or sums
        self._rows += x.shape[1]

    def whiten(self) -> None:
        """The statistics stay on the CPU until here, since MPS has no float64."""
        mean, square, output_mean, output_square, *gram = (total / self._rows for total in self._sums)
        scale = 1 / _spread(mean, square)
        self._mean, self._scale = mean[:, None].to(self.bias), scale[:, None].to(self.bias)
        self._spread = _spread(output_mean, output_square)[..., None].to(self.bias)
        if gram:
            correlation = (gram[0] - mean[..., None] * mean[:, None]) * scale[..., None] * scale[:, None]
            # Any square root of the inverse whitens, but Adam does best along the principal axes.
            energies, axes = torch.linalg.eigh(correlation)
            self._basis = (axes * (energies.clamp(min=0) + DAMPING).rsqrt()[:, None]).to(self.bias)
        self._sums = []

    @torch.no_grad()
    def step(self, rate: float) -> None:
        if self.kernel.grad is None or self.bias.grad is None:
            return
        shift = self.bias.grad.reshape(self._spread.shape)
        slopes = (self.kernel.grad.reshape(*shift.shape[:2], -1) - shift * self._mean) * self._scale
        if self._is_full:
            slopes = slopes @ self._basis
        gradient = torch.cat([slopes, shift], 2).mul_(self._spread)
        self.kernel.grad = self.bias.grad = None
        self._steps += 1
        self._first.lerp_(gradient, 1 - MOMENTUM)
        self._second.mul_(MEMORY).addcmul_(gradient, gradient, value=1 - MEMORY)
        size = rate * ((1 - MEMORY**self._steps) / (self._width + 1)) ** 0.5 / (1 - MOMENTUM**self._steps)
        change = (self._first / self._second.sqrt().add_(1e-12)).mul_(size * self._spread)
        slopes, shift = change[..., :-1], change[..., -1]
        if self._is_full:
            slopes = slopes @ self._basis.mT
        slopes = slopes * self._scale
        self.kernel -= slopes.reshape(self.kernel.shape)
        self.bias -= (shift - (slopes * self._mean).sum(2)).ravel()


def _spread(mean: Tensor, square: Tensor) -> Tensor:
    """With a floor, for channels that were silent in these samples."""
    variance = (square - mean**2).clamp(min=0)
    return (variance + FLOOR * variance.mean() + 1e-6 * square.mean() + 1e-12).sqrt()
