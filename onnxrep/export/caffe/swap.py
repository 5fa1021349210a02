"""Making a network that was trained on RGB take the board's BGR."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from onnxrep.export.caffe.layers import CaffeLayer
from onnxrep.graph import Tensor

_CHANNEL_BY_CHANNEL = frozenset(
    {"Scale", "PReLU", "Power", "Pooling", "ReLU", "Sigmoid", "TanH", "AbsVal", "Exp", "Log"}
)
_INPUT_AXES = {"Convolution": 1, "Deconvolution": 0}  # of their weights


def reverse_channels(layers: Sequence[CaffeLayer], image: Tensor, outputs: Collection[Tensor]) -> set[Tensor]:
    """Reorder the weights up to the first convolutions. Returns the tops that are then reversed; none if it cannot."""
    tops, blobs = {image}, {}
    for layer in layers:
        if tops.isdisjoint(layer.bottoms):
            continue
        if layer.type in _INPUT_AXES and "group" not in layer.params["convolution_param"]:
            blobs[layer] = [np.flip(layer.blobs[0], _INPUT_AXES[layer.type]), *layer.blobs[1:]]
        elif layer.type in _CHANNEL_BY_CHANNEL and len(layer.bottoms) == 1 and layer.tops[0] not in outputs:
            blobs[layer] = [blob[::-1] for blob in layer.blobs]
            tops.add(layer.tops[0])
        else:
            return set()
    for layer, reordered in blobs.items():
        layer.blobs = reordered
    return tops


def reversing_layer(bottom: Tensor, top: Tensor) -> CaffeLayer:
    params = {"convolution_param": {"num_output": 3, "bias_term": False, "kernel_size": [1]}}
    return CaffeLayer("Convolution", [bottom], [top], params, [np.eye(3)[::-1].reshape(3, 3, 1, 1)])
