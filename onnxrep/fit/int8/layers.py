"""What a quantizer rounds: the layers' weights, and the tensors between the layers."""

from __future__ import annotations

import numpy as np

from onnxrep.graph import FLOATS, Model, Node, Tensor
from onnxrep.regions import weights_of

WEIGHT_STEPS, ACTIVATION_STEPS = 127, 255  # on each side of zero; from the lowest value to the highest
_LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_CLAMPS = ("Relu", "Clip")


def layers_of(model: Model) -> list[Node]:
    """The main graph's products of an activation and constant float weights."""
    return [node for node in model.graph.nodes if node.op in _LAYER_OPS and _has_weights(node)]


def _has_weights(node: Node) -> bool:
    x, weight = node.inputs[:2]
    is_matrix = (weight.rank or 0) > 1 and bool(weight.size)
    return weight.is_constant and weight.dtype in FLOATS and is_matrix and not x.is_constant


def is_quantized(model: Model) -> bool:
    marks = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer")
    return any(mark in node.op for node in model.graph.nodes for mark in marks)


def rounded_tensors(layers: list[Node]) -> dict[Tensor, Node]:
    """Each layer's result and input, with the layer that answers for it: its writer, or else its first reader."""
    owners = {}
    for layer in layers:
        owners[next(iter(layer.output.users)).output if is_clamped(layer.output) else layer.output] = layer
        owners.setdefault(layer.inputs[0], layer)
    return owners


def is_clamped(tensor: Tensor) -> bool:
    """Then it is not rounded itself: a quantizer folds the clamp into the range, and rounds the clamp's result."""
    return tensor.sole_user is not None and tensor.sole_user.op in _CLAMPS


def rounded_weight(layer: Node, per_channel: bool) -> np.ndarray:
    """Symmetrically, with one scale in all or one for each output channel."""
    weight = weights_of(layer.inputs[1])
    has_rows = layer.op == "Conv" or layer.attrs.get("transB")
    outputs = 0 if has_rows else weight.ndim - 1 if layer.op == "MatMul" else 1
    axes = tuple(axis for axis in range(weight.ndim) if axis != outputs or not per_channel)
    step = np.abs(weight).max(axes, keepdims=True).astype(np.result_type(weight, np.float32)) / WEIGHT_STEPS
    step[step == 0] = 1
    return np.rint(weight / step) * step
