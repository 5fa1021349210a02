"""The extremes of each channel on the user's samples, which pass through one batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import helper

from onnxrep.errors import CannotCheck, OnnxrepError
from onnxrep.graph import Model, Snapshot, Tensor, snapshot
from onnxrep.progress import track
from onnxrep.runtime.feeds import Feed
from onnxrep.runtime.runner import Runner, require_runnable


class Extremes(NamedTuple):
    """As [feeds, channels], with zero always between them. A tensor without known channels counts as one channel."""

    lowest: np.ndarray
    highest: np.ndarray


def has_channels(tensor: Tensor) -> bool:
    return bool(tensor.shape and len(tensor.shape) > 1 and tensor.shape[1])


def measure_extremes(
    model: Model, tensors: Sequence[Tensor], feeds: Iterable[Feed], count: int
) -> dict[Tensor, Extremes]:
    """onnxruntime reduces each tensor, so that none is kept to the end of a run."""
    saved = snapshot(model).copy()
    ends = {tensor: [_add_reduction(saved, tensor, op) for op in ("ReduceMin", "ReduceMax")] for tensor in tensors}
    graph = saved.skeleton.graph
    try:
        require_runnable(model)
        runner = Runner(saved, [name for pair in ends.values() for name in pair], optimization="all")
        found = [_without(runner(feed), graph.output) for feed in track(feeds, "Measuring ranges", count)]
    except CannotCheck as error:
        raise CannotCheck(f"onnxruntime cannot run the model on the calibration data: {error}") from None
    extremes = {}
    for tensor, pair in ends.items():
        lowest, highest = (np.array([each[name].ravel() for each in found], np.float64) for name in pair)
        extremes[tensor] = Extremes(np.minimum(lowest, 0), np.maximum(highest, 0))
        require_finite(tensor, *extremes[tensor])
    return extremes


def require_finite(tensor: Tensor, *figures: np.ndarray) -> None:
    if not all(np.isfinite(each).all() for each in figures):
        raise OnnxrepError(f"the tensor {tensor.name!r} is not finite on the calibration data; check the preprocessing")


def _without(values: dict[str, np.ndarray], outputs: Iterable[object]) -> dict[str, np.ndarray]:
    for output in outputs:
        values.pop(output.name, None)  # type: ignore[attr-defined]
    return {name: each.copy() for name, each in values.items()}


def _add_reduction(saved: Snapshot, tensor: Tensor, op: str) -> str:
    nodes, name, inputs = saved.skeleton.graph.node, f"{tensor.name} ({op})", [tensor.name]
    axes = [0, *range(2, tensor.rank or 0)] if has_channels(tensor) else None
    if axes and tensor.graph.opset >= 18:
        inputs.append(f"{name} axes")
        nodes.append(helper.make_node("Constant", [], inputs[1:], value_ints=axes))
        axes = None
    nodes.append(helper.make_node(op, inputs, [name], axes=axes))
    return name
