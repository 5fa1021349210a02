"""Chains of reshapes, and the sizes around them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.graph.size import Sizes
from onnxrep.graph.symbolic import symbolic_value

NOT_FOLLOWED = "the sizes that it is given are computed at run time"


def known_sizes(x: Tensor) -> Sizes:
    if x.sizes is None:
        raise Refusal("the shape of its input is unknown")
    return x.sizes


def sizes_around(nodes: Sequence[Node]) -> tuple[Sizes, Sizes]:
    """Before and after a chain of reshapes."""
    before = known_sizes(nodes[0].inputs[0])
    for node in nodes:
        _require_followed(node)
    return before, known_sizes(nodes[-1].output)


def chain_into(node: Node, ops: Collection[str], longest: int = 8) -> list[Node]:
    """The node, after those of these kinds that lead straight to it."""
    chain = [node]
    while len(chain) < longest and (earlier := chain[0].inputs[0].producer) and earlier.op in ops:
        chain.insert(0, earlier)
    return chain


def _require_followed(node: Node) -> None:
    if node.op == "Squeeze" and not node.argument(1, "axes") and node.inputs[0].size is None:
        raise Refusal("a Squeeze without axes also drops a dynamic size whenever that is 1")
    if any(each.name and symbolic_value(each) is None for each in node.inputs[1:]):
        raise Refusal(NOT_FOLLOWED)
