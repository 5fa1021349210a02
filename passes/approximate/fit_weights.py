from __future__ import annotations

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.ops.linear import Linear
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule(("Conv", "Gemm", "Add"), Phase.APPROXIMATE, exact=False)
def fit_weights(node: Node, new: Draft) -> Tensor | None:
    """Give a layer the weights that were fitted to the calibration samples.

        before:  x -> Conv -> y
        after:   x -> Conv with other weights -> y

    It acts only for `--relu --calibrate` and `--int8`, on Conv, Gemm, and MatMul with its Add.
    """
    weights = new.context.fitted.get(node.output.name)
    if weights is None or node.graph is not node.graph.model.graph or node.made_by == "fit-weights":
        return None
    layer = Linear.of(node)
    return layer.draft(new, *(values.astype(np.float64) for values in weights)) if layer else None
