from __future__ import annotations

import numpy as np

from onnxrep.fit.int8.channels import by_channels
from onnxrep.graph import Node, Tensor
from onnxrep.regions import weights_of
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule(("Conv", "Gemm"), Phase.LOWER, together=True)
def equalize_channels(node: Node, new: Draft) -> Tensor | None:
    """For INT8, scale each channel in the layer that writes it, and back in those that read it.

        before:  x -> Conv(A) -----> Relu -> Conv(B) -----> y
        after:   x -> Conv(s * A) -> Relu -> Conv(B / s) -> y

    The scales are chosen for the whole graph at once, so it acts only under `--int8-friendly`. They pass through
    ReLUs, pools, sums, Concat, Split and nearest Resize. A channel that meets any other operator, or is an output,
    keeps its values. A tensor whose values change gets a new name.
    """
    if node.output.name not in new.context.fitted or node.made_by == "equalize-channels":
        return None
    (read, written), bias = new.context.fitted[node.output.name], node.input(2)
    weight = weights_of(node.inputs[1]).astype(np.float64)
    view = by_channels(node, weight)
    view *= written.reshape(len(view), -1, 1, 1) / read.reshape(len(view), 1, -1, 1)
    return new.like(node, node.inputs[0], weight, weights_of(bias) * written if bias else None)
