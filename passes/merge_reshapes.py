from __future__ import annotations

from onnxrep.graph import Draft, Node, Tensor
from onnxrep.rules import Phase, rule

_KEEP_ORDER = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})


@rule("Reshape", Phase.CLEAN)
def merge_reshapes(node: Node, new: Draft) -> Tensor | None:
    """Reshape once instead of twice.

        before:  x -> Flatten -> Reshape -> y
        after:   x -> Reshape -> y

    A norm that was folded into a Linear layer leaves such pairs behind. The second shape must be a constant that copies
    no dimension from its input.
    """
    between, shape = node.inputs[0], node.inputs[1].value
    first = between.producer
    if first is None or first.op not in _KEEP_ORDER or between.sole_user is None or between.kept or node.output.kept:
        return None
    return new.like(node, first.inputs[0]) if shape is not None and shape.all() else None
