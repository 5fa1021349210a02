"""What a quantizer rounds: the layers' weights, and the tensors between the layers."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxrep.fit.statistics import Range
from onnxrep.graph import Model, Tensor
from onnxrep.graph.storage import NUMPY_TYPES
from onnxrep.ops.linear import Linear

WEIGHT_STEPS, ACTIVATION_STEPS = 127, 255  # on each side of zero; from the lowest value to the highest
_CLAMPS = ("Relu", "Clip")


def is_quantized(model: Model) -> bool:
    marks = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer")
    return any(mark in node.op for node in model.graph.nodes for mark in marks)


def rounded_tensors(layers: Iterable[Linear]) -> dict[Tensor, Linear]:
    """Each layer's result and input, with the layer that answers for it: its writer, or else its first reader."""
    owners = {}
    for layer in layers:
        owners[next(iter(layer.output.users)).output if is_clamped(layer.output) else layer.output] = layer
        owners.setdefault(layer.source, layer)
    return owners


def is_clamped(tensor: Tensor) -> bool:
    """Then it is not rounded itself: a quantizer folds the clamp into the range, and rounds the clamp's result."""
    return tensor.sole_user is not None and tensor.sole_user.op in _CLAMPS


def rounded_kernel(layer: Linear, per_channel: bool) -> np.ndarray:
    """Symmetrically, with one scale in all or one for each output channel."""
    kernel = layer.kernel()
    peaks = np.abs(kernel).max(tuple(range(per_channel, kernel.ndim)), keepdims=True)
    step = peaks.astype(np.result_type(kernel, np.float32)) / WEIGHT_STEPS
    step[step == 0] = 1
    return np.rint(kernel / step) * step


def step_of(tensor: Tensor, found: Range) -> float:
    """Between two of the values that the tensor is rounded to."""
    span = float(found.highest.max(initial=0)) - float(found.lowest.min(initial=0))
    smallest = float(np.finfo(NUMPY_TYPES[tensor.dtype] if tensor.dtype else np.float32).tiny)
    return max(span / ACTIVATION_STEPS, smallest) if span else 1.0
