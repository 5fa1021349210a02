"""GPTQ (Frantar et al., 2023): each weight's rounding error is made up for by those that are not yet rounded.

Bias correction (Nagel et al., 2019) takes the mean of what is left.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxrep.fit.drift import past_head
from onnxrep.fit.int8.encoding import ACTIVATION_STEPS, PAIR_SUM, Encoding, partners
from onnxrep.fit.int8.placement import scale_source
from onnxrep.fit.int8.simulation import Simulation
from onnxrep.fit.patches import Moments, patches, places_of, some_places
from onnxrep.fit.samples import Feeds
from onnxrep.fit.weights import Weights, free_weights
from onnxrep.ops.linear import Linear
from onnxrep.progress import track
from onnxrep.runtime.feeds import Feed
from onnxrep.runtime.response import up_to
from onnxrep.runtime.runner import Runner
from onnxrep.targets.quantizer import Quantizer

WIDEST_BLOCK = 600  # weights of one output that make up for each other
PATCHES = 1000  # of each layer
DAMPING, DAMPING_PER_SCARCITY = 0.002, 0.2  # the second is times the block's width over the patches
SPREADS = 1.5  # standard deviations above its mean, past which an activation and its neighbour rarely are at once
_COLUMNS_AT_ONCE = 64


class Rounded(NamedTuple):
    weights: Weights
    encoding: Encoding


def rounded_weights(simulation: Simulation, feeds: Feeds | list[Feed]) -> dict[str, Rounded]:
    """For each float32 layer that a fit may change, by the name of its output. A decoder's stay, to be known again."""
    model, decoder = simulation.model, past_head(simulation.model)
    layers = [each for each in simulation.layers if each.node in simulation.integer and each.source not in decoder]
    layers = [each for each in layers if each.weight.dtype == TensorProto.FLOAT]
    free = {layer: (weights, Moments(), _block_width(layer)) for layer in layers if (weights := free_weights(layer))}
    sources = dict.fromkeys(layer.source for layer in free if layer.source.producer)
    runner = Runner(up_to(model, sources), optimization="all") if sources else dict
    rng, each = np.random.default_rng(0), -(-PATCHES // len(feeds))
    for feed in track(feeds, "Measuring the layers' inputs"):
        values = {**feed, **runner(feed)}
        for layer, (_, moments, width) in free.items():
            source = values[layer.source.name]
            columns = patches(layer.axes, source, some_places(places_of(layer, source), each, rng))
            moments.add(columns.reshape(-1, width, columns.shape[1]))
    found = track(free.items(), "Rounding the weights")
    return {layer.output.name: _rounded(layer, weights, moments, simulation) for layer, (weights, moments, _) in found}


def kernel_encoding(layer: Linear, kernel: np.ndarray, quantizer: Quantizer) -> Encoding:
    is_free = quantizer.is_ours and _is_paired(layer, quantizer)
    return (Encoding.of_paired_kernel if is_free else Encoding.of_kernel)(kernel, quantizer)


def _is_paired(layer: Linear, quantizer: Quantizer) -> bool:
    """Depthwise kernels widen each product on its own."""
    return quantizer.saturates and layer.shape[:2] != (layer.groups, 1)


def _block_width(layer: Linear) -> int:
    """A block is a group, or some of its channels."""
    _, channels, *taps = layer.shape
    fitting = (n for n in range(channels, 0, -1) if not channels % n and n * prod(taps) <= WIDEST_BLOCK)
    return next(fitting, 1) * prod(taps)


def _rounded(layer: Linear, weights: Weights, moments: Moments, simulation: Simulation) -> Rounded:
    kernel, groups, quantizer = weights.kernel.astype(np.float64), layer.groups, simulation.quantizer
    mean, covariance = moments.result()
    encoding, width = kernel_encoding(layer, kernel, quantizer), mean.shape[1]
    levels = kernel / encoding.scale
    least, most = (np.broadcast_to(end, kernel.shape) for end in encoding.levels)
    is_pinned = _extremes(levels, encoding, quantizer) & (quantizer.float_weights or not quantizer.is_ours)
    if _is_paired(layer, quantizer):
        reach = np.full(kernel.shape, float(ACTIVATION_STEPS))
        if not quantizer.is_ours and (source := simulation.encodings.get(scale_source(layer.source, quantizer))):
            usual = (mean + SPREADS * np.sqrt(np.einsum("bii->bi", covariance).clip(0))).reshape(groups, 1, -1)
            usual = np.repeat(usual, len(kernel) // groups, 1).reshape(kernel.shape)
            reach = (usual / source.scale + source.zero_point).clip(1, ACTIVATION_STEPS)
        least, most = (
            np.maximum(least, -_room(-levels, reach, is_pinned)),
            np.minimum(most, _room(levels, reach, is_pinned)),
        )

    def in_blocks(values: np.ndarray) -> np.ndarray:
        """As [blocks, width, outputs]."""
        split = values.reshape(groups, len(kernel) // groups, -1, width)
        return split.transpose(0, 2, 3, 1).reshape(len(mean), width, -1)

    least, most = (in_blocks(np.where(is_pinned, np.rint(levels).clip(*encoding.levels), end)) for end in (least, most))
    chosen = _compensated(in_blocks(levels), least, most, _damped(covariance, mean, moments.count))
    chosen = chosen.reshape(groups, -1, len(kernel) // groups).transpose(0, 2, 1).reshape(kernel.shape)
    chosen = chosen * encoding.scale
    lost = (kernel - chosen).reshape(groups, len(kernel) // groups, -1) @ mean.reshape(groups, -1, 1)
    return Rounded(Weights(chosen.astype(np.float32), (weights.bias + lost.ravel()).astype(np.float32)), encoding)


def _extremes(levels: np.ndarray, encoding: Encoding, quantizer: Quantizer) -> np.ndarray:
    """The weights that must keep their levels, for a vendor's quantizer to find the same encoding again."""
    rows, (lowest, highest) = levels.reshape(len(levels), -1), encoding.levels
    found = np.zeros(rows.shape, bool)
    for end in (np.abs(rows).argmax(1),) if quantizer.symmetric else (rows.argmin(1), rows.argmax(1)):
        found[np.arange(len(rows)), end] = True
    nearest = np.clip(np.rint(levels), lowest, highest)
    return found.reshape(levels.shape) & (quantizer.power_of_two | (nearest == lowest) | (nearest == highest))


def _room(levels: np.ndarray, reach: np.ndarray, is_pinned: np.ndarray) -> np.ndarray:
    """The highest level of each weight at which no pair saturates, if the activations go up to `reach`.

    The two share what is left or lacking equally, unless one is pinned.
    """
    own = levels.clip(0) * reach
    spare = PAIR_SUM - own - partners(own)
    return np.floor((own + spare * np.where(partners(is_pinned * own) > 0, 1, 0.5)) / reach + 1e-6).clip(0)


def _damped(covariance: np.ndarray, mean: np.ndarray, rows: int) -> np.ndarray:
    diagonal = np.arange(width := mean.shape[1])
    energy = covariance[:, diagonal, diagonal].clip(0) + DAMPING * mean**2
    floor = 0.1 * energy.mean(1, keepdims=True) + 1e-30
    covariance[:, diagonal, diagonal] += (DAMPING + DAMPING_PER_SCARCITY * width / rows) * (energy + floor)
    return covariance


def _compensated(levels: np.ndarray, least: np.ndarray, most: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Whole numbers near the levels, chosen one column at a time, and those of the strongest inputs first.

    With the covariance as U D U', for a unit upper triangle U, the error is a sum of squares with one for each column.
    """
    blocks = np.arange(len(levels))[:, None]
    order = np.argsort(-np.einsum("bii->bi", covariance), 1)
    backward = order[:, ::-1]
    upper = np.linalg.cholesky(covariance[blocks[..., None], backward[..., None], backward[:, None]])[:, ::-1, ::-1]
    feedback = (upper / np.einsum("bii->bi", upper)[:, None]).transpose(0, 2, 1).astype(np.float32, order="C")
    levels, least, most = (each[blocks, order].astype(np.float32) for each in (levels, least, most))
    chosen, errors = np.empty_like(levels), np.empty_like(levels)
    for start in range(0, levels.shape[1], _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        wanted = levels[:, part] + feedback[:, part, :start] @ errors[:, :start]
        for at in range(start, start + wanted.shape[1]):
            own = wanted[:, at - start] + (feedback[:, at, None, start:at] @ errors[:, start:at])[:, 0]
            chosen[:, at] = np.rint(own).clip(least[:, at], most[:, at])
            errors[:, at] = levels[:, at] - chosen[:, at]
    return chosen[blocks, np.argsort(order, 1)]
