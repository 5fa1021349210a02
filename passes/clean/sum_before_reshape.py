from __future__ import annotations

from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.regions import SUM_OPS
from onnxrep.regions.twins import recipe
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule(SUM_OPS, Phase.CLEAN)
def sum_before_reshape(node: Node, new: Draft) -> Tensor | None:
    """Add tensors first, when each is reshaped in the same way.

        before:  a -> Squeeze -+
                 b -> Squeeze -+-> Add -> y
        after:   a, b -> Add -> Squeeze -> y

    Keras and Paddle export a 1-D convolution as a 2-D one and a Squeeze, which would hide the branches from each other.
    """
    reshapes = [producer for tensor in node.inputs if (producer := tensor.private_producer)]
    if not 1 < len(reshapes) == len(node.inputs) or reshapes[0].op not in ("Squeeze", "Reshape"):
        return None
    first = reshapes[0]
    source, settings = first.inputs[0], recipe(first)
    if node.output.kept or node.output.dtype not in FLOATS or source.shape is None or source.is_constant:
        return None
    if any(recipe(other) != settings or other.inputs[0].shape != source.shape for other in reshapes):
        return None
    # Dynamic sizes may broadcast, which only a Squeeze of stated axes is indifferent to.
    if None in source.shape and not (first.op == "Squeeze" and first.argument(1, "axes")):
        return None
    return new.like(first, new.like(node, *(each.inputs[0] for each in reshapes)))
