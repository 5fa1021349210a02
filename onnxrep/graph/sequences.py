"""Sequences whose elements are known without running the model."""

from __future__ import annotations

from typing import NamedTuple

from onnxrep.graph.ir import Node, Partial, Tensor

_LONGEST = 1024


class Pieces(NamedTuple):
    """What a SplitToSequence makes."""

    source: Tensor
    axis: int
    widths: list[int]
    keeps_axis: bool

    def sizes(self, index: int) -> Partial:
        sizes = self.source.sizes or ()
        return (*sizes[: self.axis], *[self.widths[index]] * self.keeps_axis, *sizes[self.axis + 1 :])


def pieces_of(sequence: Tensor) -> Pieces | None:
    node = sequence.producer
    if node is None or node.op != "SplitToSequence" or not (shape := node.inputs[0].shape):
        return None
    axis, widths = node.attrs.get("axis", 0) % len(shape), node.argument(1, "split", 1)
    if isinstance(widths, int):
        size = shape[axis]
        if not size or widths < 1 or size > widths * _LONGEST:
            return None
        widths = [min(widths, size - start) for start in range(0, size, widths)]
    keeps_axis = bool(node.attrs.get("keepdims", 1))
    if not widths or (node.input(1) and not keeps_axis):  # there onnxruntime departs from the standard
        return None
    return Pieces(node.inputs[0], axis, widths, keeps_axis)


def elements_of(sequence: Tensor) -> list[Tensor] | None:
    """Of a sequence that is listed, or appended to."""
    appended: list[Tensor] = []
    node = sequence.producer
    while node and node.op == "SequenceInsert" and not node.input(2) and len(appended) < _LONGEST:
        appended.append(node.inputs[1])
        node = node.inputs[0].producer
    return [*node.inputs, *appended[::-1]] if node and node.op in ("SequenceConstruct", "SequenceEmpty") else None


def index_of(node: Node, length: int) -> int | None:
    """The constant position that a SequenceAt reads."""
    value = node.inputs[1].value if node.op == "SequenceAt" and node.inputs[1].size == 1 else None
    return value.item() % length if value is not None and -length <= value.item() < length else None


def element_type(node: Node) -> tuple[int, Partial | None]:
    """The type and the sizes of what a SequenceAt gives, as far as they are known."""
    if (pieces := pieces_of(node.inputs[0])) and (index := index_of(node, len(pieces.widths))) is not None:
        return pieces.source.dtype, pieces.sizes(index)
    if (elements := elements_of(node.inputs[0])) and (index := index_of(node, len(elements))) is not None:
        return elements[index].dtype, elements[index].sizes
    return 0, None
