from __future__ import annotations

from onnxrep.graph import Node, Tensor
from onnxrep.ops.traits import RESHAPES
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule("Reshape", Phase.CLEAN)
def merge_reshapes(node: Node, new: Draft) -> Tensor | None:
    """Reshape once instead of twice.

        before:  x -> Flatten -> Reshape -> y
        after:   x -> Reshape -> y

    A norm that was folded into a Linear layer leaves such pairs behind. The second shape must be a constant that copies
    no dimension from its input.
    """
    first, shape = node.inputs[0].private_producer, node.inputs[1].value
    if first is None or first.op not in RESHAPES or node.output.kept:
        return None
    return new.like(node, first.inputs[0]) if shape is not None and shape.all() else None
