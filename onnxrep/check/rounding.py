"""How far rounding alone moves a model, measured by running it with its weights and inputs off in their last bits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxrep.graph import FLOATS, Snapshot
from onnxrep.graph.storage import to_array
from onnxrep.ops.traits import RESIZES
from onnxrep.runtime.copies import messages

DRAWS = 4
ALLOWED_FACTOR = 4  # over the largest of the draws
# In units of the last place. A long sum in float32 gathers several; onnxruntime sums fp16 in float32.
_NUDGES = {np.dtype(np.float16): 1, np.dtype(np.float32): 8, np.dtype(np.float64): 8}


def nudged(values: Any, rng: np.random.Generator, sign: int) -> Any:
    """Whole numbers stay: they are exact, as in a mask or a table of ones."""
    if not isinstance(values, np.ndarray) or values.dtype not in _NUDGES:
        return values
    steps = rng.integers(0, 2, values.shape, np.int8) * np.int8(2 * sign) - np.int8(sign)
    with np.errstate(all="ignore"):
        moved = values + np.spacing(values) * _NUDGES[values.dtype] * steps
        return np.where(values == np.rint(values), values, moved).astype(values.dtype)


def nudged_model(model: Snapshot, draw: int) -> Snapshot:
    """Draws come in pairs of opposite sign, since a Relu passes on only one of the two."""
    model, rng, sign = model.copy(), np.random.default_rng(draw // 2), 1 - draw % 2 * 2
    graph = model.skeleton.graph
    scales = {name for node in graph.node if node.op_type in RESIZES for name in node.input[1:]}
    constants = (node for node in graph.node if node.op_type == "Constant" and node.output[0] in scales)
    fixed = [attribute.t for node in constants for attribute in node.attribute]
    for tensor in [each for each in messages(model.skeleton) if isinstance(each, TensorProto)]:
        # A lone number may be a factor of a size, which would then round down.
        if tensor.data_type not in FLOATS or np.prod(tensor.dims) < 2 or tensor.name in scales or tensor in fixed:
            continue
        if tensor.name in model.payloads:
            model.payloads[tensor.name] = nudged(to_array(model.payloads[tensor.name]), rng, sign)
        else:
            tensor.CopyFrom(numpy_helper.from_array(nudged(to_array(tensor), rng, sign), tensor.name))
    return model


def nudged_feed(feed: Mapping[str, Any], draw: int, exact: Iterable[str]) -> dict[str, Any]:
    rng, sign = np.random.default_rng(draw // 2), 1 - draw % 2 * 2
    return {name: nudged(value, rng, sign) for name, value in feed.items()} | {name: feed[name] for name in exact}


class Excuse:
    """Whether one tensor's difference is within what the nudged runs so far did to it."""

    def __init__(self, expected: Any, actual: Any) -> None:
        is_float = isinstance(expected, np.ndarray) and expected.dtype.kind == "f"
        self._is_possible = is_float and isinstance(actual, np.ndarray) and expected.shape == actual.shape
        self.expected, self.actual = expected, actual
        self._noise: np.ndarray | None = None

    def add(self, other: Any) -> None:
        if self._is_possible and np.shape(other) == self.expected.shape:
            moved = _distance(self.expected, other)
            self._noise = moved if self._noise is None else np.maximum(self._noise, moved)

    def holds(self, rows: tuple[int, ...] | None) -> bool:
        """Both at its worst and on average, for each field. A wrong weight moves many values a little."""
        if self._noise is None:
            return False
        is_stable = np.isfinite(self._noise)  # elsewhere rounding decides whether the source is finite
        noise, error = (np.where(is_stable, each, 0) for each in (self._noise, _distance(self.expected, self.actual)))
        floor = np.spacing(np.abs(np.nan_to_num(self.expected, posinf=0, neginf=0)).max(rows))
        return all(
            (measure(error, rows) <= ALLOWED_FACTOR * np.maximum(measure(noise, rows), floor)).all()
            for measure in (np.max, np.mean)
        )


def _distance(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Infinite where only one is finite."""
    with np.errstate(all="ignore"):
        distance = np.abs(np.subtract(expected, actual, dtype=np.result_type(expected, np.float32)))
    is_same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return np.where(is_same, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
