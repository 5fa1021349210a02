from __future__ import annotations

from onnxrep.graph import Node, Tensor
from onnxrep.regions import foldable, per_channel
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule("Reshape", Phase.CLEAN)
def unwrap_norms(node: Node, new: Draft) -> Tensor | None:
    """Drop the two reshapes that let a batch norm work on tokens, whatever their number is.

        before:  x -> Flatten to [tokens, channels] -> BatchNormalization -> Reshape to Shape(x) -> y
        after:   x -> Mul -> Add -> y

    The scale and the shift then fold into the MatMul that made `x`.
    """
    norm, measure = (tensor.producer for tensor in node.inputs)
    if not norm or not measure or measure.op != "Shape" or measure.attrs or not norm.output.sole_user:
        return None
    x, form = measure.inputs[0], foldable(norm) if norm.op == "BatchNormalization" else None
    flatten = form and form.source.producer
    if not form or not flatten or flatten.op not in ("Flatten", "Reshape") or flatten.inputs[0] is not x:
        return None
    channels = x.shape[-1] if x.shape else None
    if not channels or (form.source.shape or ())[1:] != (channels,) or node.output.kept or norm.output.kept:
        return None
    scale, shift = (per_channel(values, 1, channels) for values in (form.scale, form.shift))
    return new.op("Add", new.op("Mul", x, scale), shift)
