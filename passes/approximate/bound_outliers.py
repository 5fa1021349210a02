from __future__ import annotations

from onnxrep.graph import Node, Tensor
from onnxrep.ops.clip import clipped
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule(None, Phase.APPROXIMATE, exact=False)
def bound_outliers(node: Node, new: Draft) -> Tensor | None:
    """For INT8, cut off a tensor's rare extremes, by which a quantizer would set its step.

        before:  x -> Conv -> Relu -------> y
        after:   x -> Conv -> Clip(0, c) -> y

    It acts only under `--int8`, with bounds that were fitted to the calibration samples. After any other operator
    than Relu or Clip, it adds the Clip.
    """
    bounds = new.context.fitted.get(node.output.name) if node.outputs else None
    if bounds is None or node.made_by == "bound-outliers":
        return None
    return clipped(new, node.inputs[0] if node.op in ("Relu", "Clip") else new.like(node), *bounds)
