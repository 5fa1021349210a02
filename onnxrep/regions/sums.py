"""Nests of sums: their terms, and adding some of those again in the source's order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count

from onnxrep.graph import Builder, Node, Tensor
from onnxrep.ops.traits import SUMS

SUM_OPS = SUMS
Signed = tuple[Tensor, int]


def joins_terms(node: Node) -> bool:
    """A shift for each channel is a step of its branch instead, and stays with what it may cancel: `m * big - big`."""
    if node.op not in SUM_OPS or len(node.inputs) != 2:
        return node.op in SUM_OPS
    return not any(x.is_constant and sum(size != 1 for size in x.shape or ()) < 2 for x in node.inputs)


def terms_of(root: Node) -> tuple[list[Signed], list[Node]]:
    """The signed terms of a nest of Add, Sub and Sum, in order, and the nodes of the nest."""
    terms, nodes, pending = [], [], [(root.output, 1)]
    while pending:
        tensor, sign = pending.pop()
        node = tensor.producer
        if node is root or (node and joins_terms(node) and tensor.private_producer):
            nodes.append(node)
            signs = (sign, -sign) if node.op == "Sub" else (sign,) * len(node.inputs)
            pending += reversed(list(zip(node.inputs, signs)))
        else:
            terms.append((tensor, sign))
    return terms, nodes


def summed_as_before(new: Builder, nest: Sequence[Node], terms: Mapping[int, Signed]) -> Tensor:
    """The terms that are left, by their places in the nest, added in its order: `(a - b) + small` stays so."""
    inner, places = {node.output for node in nest[1:]}, count()
    stack: list[tuple[Node, list[Signed | None]]] = [(nest[0], [])]
    while True:
        node, parts = stack[-1]
        if len(parts) < len(node.inputs):
            tensor = node.inputs[len(parts)]
            if tensor in inner and tensor.producer:
                stack.append((tensor.producer, []))
            else:
                parts.append(terms.get(next(places)))
            continue
        stack.pop()
        total = _joined(new, [part for part in parts if part])
        if not stack:
            assert total is not None
            return total[0]
        stack[-1][1].append(total)


def _joined(new: Builder, parts: Sequence[Signed]) -> Signed | None:
    """The signs are those in the whole sum, so it is negative only if every part is."""
    if len(parts) > 2 and len({sign for _, sign in parts}) == 1:
        return new.op("Sum", *(tensor for tensor, _ in parts)), parts[0][1]
    total = parts[0] if parts else None
    for tensor, sign in parts[1:]:
        assert total is not None
        if sign == total[1]:
            total = new.op("Add", total[0], tensor), sign
        else:
            total = new.op("Sub", *(total[0], tensor)[:: total[1]]), 1
    return total
