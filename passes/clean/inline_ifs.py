from __future__ import annotations

from onnxrep.graph import Node, Tensor
from onnxrep.graph.infer import taken_branch
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule("If", Phase.CLEAN)
def inline_ifs(node: Node, new: Draft) -> list[Tensor] | None:
    """Replace an If whose condition is known with the branch that it takes.

    before:  Shape(x) -> Gather -> Equal -> If(then: BatchNormalization, else: Neg)
    after:   BatchNormalization
    """
    body = taken_branch(node)
    if body is None or getattr(body.proto, "sparse_initializer", None):
        return None
    return new.absorb(body)
