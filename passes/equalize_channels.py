from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxrep.graph import Draft, Node, Tensor
from onnxrep.int8.channels import by_channels
from onnxrep.regions import weights_of
from onnxrep.rules import Phase, rule

Scales = Mapping[Node, tuple[np.ndarray, np.ndarray]]  # of a layer's input channels and of its output channels


@rule(("Conv", "Gemm"), Phase.LOWER, together=True)
def equalize_channels(node: Node, new: Draft, scales: Scales | None = None) -> Tensor | None:
    """For INT8, scale each channel in the layer that writes it, and back in those that read it.

        before:  x -> Conv(A) -----> Relu -> Conv(B) -----> y
        after:   x -> Conv(s * A) -> Relu -> Conv(B / s) -> y

    The scales are chosen for the whole graph at once, so it acts only under `--int8-friendly`. They pass through
    ReLUs, pools, sums, Concat, Split and nearest Resize. A channel that meets any other operator, or is an output,
    keeps its values. A tensor whose values change gets a new name.
    """
    if not scales or node not in scales:
        return None
    (read, written), bias = scales[node], node.input(2)
    weight = weights_of(node.inputs[1]).astype(np.float64)
    view = by_channels(node, weight)
    view *= written.reshape(len(view), -1, 1, 1) / read.reshape(len(view), 1, -1, 1)
    return new.like(node, node.inputs[0], weight, weights_of(bias) * written if bias else None)
