"""Chains of operators that only move elements: the sizes around them, and what they do at sample sizes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from math import prod

import numpy as np

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.graph.evaluate import CannotEvaluate, evaluate
from onnxrep.graph.size import Dim, Size, Sizes, names_in, size_at
from onnxrep.graph.symbolic import symbolic_value, value_at

NOT_FOLLOWED = "the sizes that it is given are computed at run time"
_SAMPLES = range(1 << 16)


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


def sample_names(x: Tensor, wanted: Sequence[int]) -> dict[Size, int]:
    """Values for the names that give each dynamic size of `x` the wanted one, or the next that it can have."""
    names: dict[Size, int] = {}
    for size, least in zip(known_sizes(x), wanted):
        names |= _reaching(size, least, names)
    return names


def replay(nodes: Sequence[Node], values: np.ndarray, names: Mapping[Size, int]) -> np.ndarray:
    """What a chain makes of an array, whose shape is that of the chain's input at these names."""
    for node in nodes:
        _require_followed(node)
        given = [value_at(each, names) for each in node.inputs[1:] if each.name]
        if any(value is None for value in given):
            raise Refusal(NOT_FOLLOWED)
        if node.op == "Flatten":
            values = values.reshape(prod(values.shape[: node.attrs.get("axis", 1)]), -1)
            continue
        try:
            values = evaluate(node, [values, *given])[0]
        except CannotEvaluate:
            raise Refusal("it does not fit every value of the dynamic sizes") from None
    return values


def chain_into(node: Node, ops: Collection[str], longest: int = 8) -> list[Node]:
    """The node, after those of these kinds that lead straight to it."""
    chain = [node]
    while len(chain) < longest and (earlier := chain[0].inputs[0].producer) and earlier.op in ops:
        chain.insert(0, earlier)
    return chain


def _reaching(size: Dim, least: int, names: dict[Size, int]) -> dict[Size, int]:
    free = names_in(size) - names.keys()

    def size_with(n: int) -> int:
        return size_at(size, names | dict.fromkeys(free, n)) or 0

    return dict.fromkeys(free, bisect_left(_SAMPLES, least, key=size_with))


def _require_followed(node: Node) -> None:
    if node.op == "Squeeze" and not node.argument(1, "axes") and node.inputs[0].size is None:
        raise Refusal("a Squeeze without axes also drops a dynamic size whenever that is 1")
    if any(each.name and symbolic_value(each) is None for each in node.inputs[1:]):
        raise Refusal(NOT_FOLLOWED)
