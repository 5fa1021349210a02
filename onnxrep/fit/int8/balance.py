"""The channel scales under which rounding to 8 bits is expected to do the least harm.

A step is set by a tensor's largest value, and rounding adds noise in proportion to it. So a larger scale lifts a
channel above the noise but may coarsen the step for all the others. The total harm is convex in the scales' logarithms,
and at its least where, for each class of channels, the terms that rise with the scale equal those that fall.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxrep.fit.int8.channels import FIXED
from onnxrep.fit.int8.quantizer import ACTIVATION_STEPS, WEIGHT_STEPS, is_clamped
from onnxrep.fit.statistics import Range
from onnxrep.graph import Tensor
from onnxrep.ops.linear import Linear
from onnxrep.progress import track

NORM = 12  # the largest value is taken as a norm of this order, which has a slope
ROUNDS = 200
LARGEST_SCALE = 2.0**12
Slopes = tuple[np.ndarray, np.ndarray, np.ndarray]  # classes, and the harm that rises and that falls with their scales


class _Weights:
    """The harm of rounding a layer's weights. Arrays are [groups, channels]."""

    def __init__(self, layer: Linear, classes: Mapping[Tensor, np.ndarray], read: Range, harm: np.ndarray) -> None:
        weight = layer.by_groups(layer.kernel())
        peaks, shape = np.abs(weight).max(3).astype(np.float64), (len(weight), -1)
        self.powers = (peaks / (peaks.max() or 1)) ** NORM
        self.noise = (peaks.max() / WEIGHT_STEPS) ** 2 * weight.shape[3]
        self.inputs, self.outputs = classes[layer.source].reshape(shape), classes[layer.output].reshape(shape)
        self.signal, self.harm = read.power.reshape(shape), harm.reshape(shape)

    def slopes(self, scales: np.ndarray) -> Iterator[Slopes]:
        read, written = scales[self.inputs], scales[self.outputs]
        over, under = written**NORM, read**-NORM
        rows = over * np.einsum("goi,gi->go", self.powers, under)
        columns = under * np.einsum("goi,go->gi", self.powers, over)
        if not (total := rows.sum()):
            return
        signal, harm = self.signal * read**2, self.harm / written**2 * self.noise * total ** (2 / NORM)
        by_input, by_output = signal * harm.sum(1, keepdims=True), harm * signal.sum(1, keepdims=True)
        yield self.inputs, by_input, columns / total * by_input.sum()
        yield self.outputs, rows / total * by_input.sum(), by_output


class _Activation:
    """The harm of rounding a tensor between layers."""

    def __init__(self, classes: np.ndarray, found: Range, harm: np.ndarray) -> None:
        peaks = np.maximum(found.highest, -found.lowest)
        self.classes, self.peaks = classes, peaks / (peaks.max() or 1)
        self.harm = harm * ((found.highest.max() - found.lowest.min()) / ACTIVATION_STEPS) ** 2

    def slopes(self, scales: np.ndarray) -> Iterator[Slopes]:
        own = scales[self.classes]
        powers = (self.peaks * own) ** NORM
        if total := powers.sum():
            harm = self.harm / own**2 * total ** (2 / NORM)
            yield self.classes, powers / total * harm.sum(), harm


def balanced_scales(
    layers: Sequence[Linear],
    classes: Mapping[Tensor, np.ndarray],
    ranges: Mapping[Tensor, Range],
    harms: Mapping[Tensor, np.ndarray],
) -> np.ndarray:
    """A scale for each class."""
    terms: list[_Weights | _Activation] = [
        *(_Weights(layer, classes, ranges[layer.source], harms[layer.output]) for layer in layers),
        *(_Activation(classes[t], ranges[t], harm) for t, harm in harms.items() if not is_clamped(t)),
    ]
    scales = np.ones(1 + max(int(each.max(initial=0)) for each in classes.values()))
    for _ in track(range(ROUNDS), "Equalizing"):
        slopes = [each for term in terms for each in term.slopes(scales)]
        if not slopes:
            break
        owners, *sides = (np.concatenate(part, axis=None) for part in zip(*slopes))
        rising, falling = (np.bincount(owners, side, len(scales)) for side in sides)
        moves = (rising > 0) & (falling > 0)
        moves[FIXED] = False
        # The ratio changes with at most this power of a scale and of a neighbour's, so the step cannot overshoot.
        scales[moves] *= np.exp((np.log(falling[moves]) - np.log(rising[moves])) / (2 * NORM + 4))
        scales = scales.clip(1 / LARGEST_SCALE, LARGEST_SCALE)
    return scales
