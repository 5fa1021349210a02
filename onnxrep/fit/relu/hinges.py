"""The stand-in that comes closest to an activation, for each channel, on the values that the channel really takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxrep.fit.network import Network, Variant
from onnxrep.fit.refit import refit
from onnxrep.fit.relu.paths import feeders, flipped, folded, may_flip
from onnxrep.fit.relu.profile import KNEES, Profile
from onnxrep.fit.relu.slopes import Slopes
from onnxrep.fit.samples import Samples

OFFSET_LEFT = 0.5  # of an offset's cost, after the refit
OFFSET_SHARE, LEAST_OFFSET_COST = 0.1, 1e-4  # the first is less, as it is weighed against an error that is steady too
STEEPEST, FLATTEST = 2.0, 1e-3
GATE_SLOPE, GATE_ROUNDS = 0.2, 3  # the first is HardSigmoid's default


class Hinge(NamedTuple):
    """`sign * relu(x * scale + shift) + offset`. The layers before take the first two, and those after the rest."""

    scale: np.ndarray
    shift: np.ndarray
    sign: np.ndarray
    offset: np.ndarray


PLAIN = Hinge(*np.array([[1.0], [0], [1], [0]]))


def best_hinges(network: Network, found: Mapping[str, Profile]) -> dict[str, Hinge]:
    hinges = dict.fromkeys(network.activations, PLAIN)
    for name, profile in found.items():
        is_gate = profile.activation.kind == "Sigmoid"
        if feeders(network, name):
            hinges[name] = best_gate(profile) if is_gate else best_hinge(profile, may_flip(network, name))
        elif not is_gate:
            _, x, _, y, _ = profile.moments
            hinges[name] = PLAIN._replace(offset=(y - x.clip(0)).sum(0))
    return hinges


def best_hinge(profile: Profile, signed: bool) -> Hinge:
    """Sums over the bins price all knees at once. With a sign, a Relu can follow a SiLU where that falls."""
    moments, penalty = profile.moments, OFFSET_SHARE * profile.offset_cost + LEAST_OFFSET_COST
    _, mean_x, mean_xx, mean_y, mean_xy = total = moments.sum(1)
    line = (mean_xy - mean_x * mean_y) / np.maximum(mean_xx - mean_x**2, 1e-12)
    root = mean_x - mean_y / np.where(np.abs(line) < 1e-6, 1e-6, line)
    # The first knee is that of a channel which is always on: at the root of its line, it needs no offset.
    sides = (
        (1, np.minimum(root, profile.lowest), moments[:, ::-1].cumsum(1)[:, ::-1]),
        (-1, np.maximum(root, profile.highest), np.concatenate([total[:, None], moments.cumsum(1)[:, :-1]], 1)),
    )
    options = []
    for side, first, (on, x, xx, y, xy) in sides[: 1 + signed]:
        knee = np.concatenate([first[None], np.broadcast_to(KNEES[:, None], (len(KNEES), len(first)))])
        mean, square, product = x - knee * on, xx - 2 * knee * x + knee**2 * on, xy - knee * y
        covariance, variance = product - mean * mean_y, square - mean**2
        slope = (covariance + penalty * mean * mean_y) / np.maximum(variance + penalty * mean**2, 1e-12)
        size = (np.abs(slope) if signed else slope).clip(FLATTEST, STEEPEST)
        slope = np.where(signed & (slope < 0), -size, size)
        offset = mean_y - slope * mean
        gain = np.nan_to_num(slope * (2 * covariance - slope * variance) - penalty * offset**2, nan=-np.inf)
        options.append((gain, side * size, -side * size * knee, side * np.sign(slope), offset))
    gains, *factors = (np.concatenate(each) for each in zip(*options))
    return Hinge(*(np.take_along_axis(each, gains.argmax(0)[None], 0)[0] for each in factors))


def best_gate(profile: Profile) -> Hinge:
    """With a HardSigmoid for the Relu. Its line is fitted to the bins in which it is not yet flat."""
    moments = profile.moments
    centres = moments[1] / np.maximum(moments[0], 1e-30)
    slope, level = np.full(centres.shape[1], GATE_SLOPE), np.full(centres.shape[1], 0.5)
    for _ in range(GATE_ROUNDS):
        on, x, xx, y, xy = (moments * (np.abs(slope * centres + level - 0.5) < 0.5)).sum(1)
        spread = on * xx - x**2
        slope = np.where(spread > 1e-9, (on * xy - x * y) / np.maximum(spread, 1e-9), slope)
        level = np.where(on > 0, (y - slope * x) / np.maximum(on, 1e-30), level)
    return PLAIN._replace(scale=slope / GATE_SLOPE, shift=(level - 0.5) / GATE_SLOPE)


def sensitivities(
    hinges: Mapping[str, Hinge], found: Mapping[str, Profile], slopes: Iterable[Slopes]
) -> dict[str, float]:
    """The square error that each would cause at the ends, to first order.

    A hinge's errors are alike in neighbouring places, so they add up to several times what noise of their size would.
    """
    sums: dict[str, list[float]] = defaultdict(list)
    for name, activation, x, gradient, _ in slopes:
        scale, shift, sign, offset = (each.astype(np.float32) for each in hinges[name])
        level = x * scale + shift
        y = (level * GATE_SLOPE + 0.5).clip(0, 1) if activation.kind == "Sigmoid" else np.maximum(level, 0) * sign
        moved = np.einsum("pc,pc->c", gradient, y + offset - activation.apply(x))
        sums[name].append(np.square(moved, dtype=float).sum())
    steady = {name: hinges[name].offset ** 2 * each.offset_cost @ each.sensitivity for name, each in found.items()}
    totals = {name: np.mean(sums[name] or 0) + OFFSET_LEFT * steady.get(name, 0) for name in hinges}
    return {name: float(np.nan_to_num(total, nan=np.inf)) for name, total in totals.items()}


def swapped_and_refitted(
    network: Network, chosen: Mapping[str, Hinge], samples: Samples, seed: int, start: Variant | None = None
) -> Variant:
    """`start` may have lost channels or rank already."""
    start = start or Variant()
    scalings = {name: hinge[:2] for name, hinge in chosen.items() if feeders(network, name)}
    weights = flipped(
        network, {name: hinge.sign for name, hinge in chosen.items() if (hinge.sign < 0).any()}, start.weights
    )
    assert weights is not None  # each may flip alone, and signs multiply
    change = replace(start, swapped=frozenset(chosen), weights=weights, scalings=scalings)
    return folded(
        network, refit(network, change, samples, f"Refitting for {len(chosen)} Relus" if chosen else "Refitting", seed)
    )
