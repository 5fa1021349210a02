"""Where to cut off each tensor: a finer step for all of its values, against the error of the few that are cut."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np
from onnx import TensorProto

from onnxrep.fit.gradient import Gradients
from onnxrep.fit.int8.calibrated import Calibrated
from onnxrep.fit.int8.gates import total_cost
from onnxrep.fit.int8.survey import Survey, by_channel, harm_of, passes, rounding_error
from onnxrep.graph import Tensor
from onnxrep.ops.clip import bounds_of
from onnxrep.ops.linear import Linear
from onnxrep.ops.traits import ACTIVATIONS
from onnxrep.progress import track
from onnxrep.runtime.feeds import Feed

SHARES = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.42, 0.35, 0.28])  # of an extreme, at which a bound is tried
LEAST_GAIN = 2e-5
FEW_PLACES = 25  # in a map of fewer, the samples show too little of what would be cut
SATURATED = [[9], [6]]  # for a Sigmoid; further out below zero, where a SiLU multiplies what is left by a large input
Bounds = dict[Tensor, tuple[float, float]]


class Outliers:
    """The harm of rounding each tensor as it is, and of cutting it off at each of some bounds."""

    def __init__(self, calibrated: Calibrated, survey: Survey, feeds: Sequence[Feed], worth: float) -> None:
        """`survey` is read for its sizes. `worth` is the harm that a Clip must save for each share of added traffic."""
        model, reads = calibrated.model, total_cost(calibrated.layers, calibrated.gates, survey)[1]
        self._tried = {t: _tried(calibrated, t) for t in calibrated.rounded if _can_bound(calibrated, t)}
        self._prices = {t: worth * _added_reads(calibrated, t) * prod(survey[t].shape) / reads for t in self._tried}
        self._scarcity = {t: 1 + FEW_PLACES / (prod(survey[t].shape[2:]) or 1) for t in self._tried}
        self._cutting = {tensor: np.zeros((2, len(SHARES))) for tensor in self._tried}
        self.rounding: dict[Tensor, float] = {}
        for values, gradients in passes(model, Gradients(model), track(feeds, "Fitting bounds")):
            for tensor, gradient in (pair for pair in gradients if pair[0] in calibrated.rounded):
                x, slope = by_channel(tensor, values[tensor.name]), by_channel(tensor, gradient)
                harm = harm_of(slope, rounding_error(x, calibrated.grid(tensor))) / len(feeds)
                self.rounding[tensor] = self.rounding.get(tensor, 0) + harm
                for side, bounds in enumerate(self._tried.get(tensor, ())):
                    self._cutting[tensor][side] += _cut(x, slope, bounds) / len(feeds)

    def bounds(self, caution: float) -> tuple[Bounds, dict[Tensor, float]]:
        """Those that gain enough when cutting counts `caution` times, and the harm that rounding will still do."""
        found: Bounds = {}
        left = dict(self.rounding)
        for tensor, (floors, ceilings) in self._tried.items():
            spans = ceilings - floors[:, None]
            rounding = left.get(tensor, 0) * (spans / (spans[0, 0] or 1)) ** 2
            harms = rounding + caution * self._scarcity[tensor] * np.add.outer(*self._cutting[tensor])
            low, high = np.unravel_index(harms.argmin(), harms.shape)
            if harms[0, 0] - harms[low, high] > self._prices[tensor] + LEAST_GAIN:
                floor, ceiling = (each or 0.0 for each in bounds_of(tensor.producer))
                found[tensor] = floors[low] if low else floor, ceilings[high] if high else ceiling
                left[tensor] = rounding[low, high]
        return found, left


def _can_bound(calibrated: Calibrated, tensor: Tensor) -> bool:
    maker = tensor.producer
    if not maker or tensor.dtype != TensorProto.FLOAT or tensor.pins or tensor in calibrated.within_gates:
        return False
    is_plain = (
        maker.op in ("Relu", "Add", "Mul") or Linear.of(maker) or (maker.op == "Clip" and None not in bounds_of(maker))
    )
    return bool(is_plain)


def _added_reads(calibrated: Calibrated, tensor: Tensor) -> int:
    """How often a chip reads the tensor again for a Clip. A layer has room for one activation, sum or product."""
    maker, reader = tensor.producer, tensor.sole_user
    if maker and maker.op in ("Relu", "Clip"):
        before = maker.inputs[0].producer
        return 2 * (maker.op == "Relu" and before is not None and before.op == "Add")
    if not maker or not Linear.of(maker):
        return 2 if maker and maker.op == "Add" else 1
    is_activated = any(tensor is gate.source for gate in calibrated.gates)
    return int(is_activated or (reader is not None and reader.op in ACTIVATIONS | {"Add", "Mul"}))


def _tried(calibrated: Calibrated, tensor: Tensor) -> np.ndarray:
    """The floors and the ceilings. A flat slope says nothing of a deep cut, so a gate stays saturated."""
    lowest, highest = calibrated.extremes[tensor]
    ends = np.array([[lowest.min()], [highest.max()]])
    flat = SATURATED if any(user.op == "Sigmoid" for user in tensor.users) else [[0], [0]]
    if any(gate.hard and tensor is gate.source for gate in calibrated.gates):
        flat = [[3], [0]]
    return np.sign(ends) * np.maximum(np.abs(ends * SHARES), np.minimum(np.abs(ends), flat))


def _cut(x: np.ndarray, slope: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The harm of each bound on one side of zero."""
    if bounds[0] == bounds[-1] or not len(at := np.flatnonzero(x > bounds[-1] if bounds[0] > 0 else x < bounds[-1])):
        return 0 * bounds
    errors = np.maximum(np.abs(x.ravel()[at]) - np.abs(bounds[:, None], dtype=np.float32), 0) * slope.ravel()[at]
    starts = np.flatnonzero(np.diff(at // x.shape[1], prepend=-1))
    return np.square(np.add.reduceat(errors, starts, 1)).sum(1)
