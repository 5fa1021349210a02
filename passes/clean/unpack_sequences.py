from __future__ import annotations

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.graph.sequences import Pieces, elements_of, index_of, pieces_of
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule(("SequenceAt", "SequenceLength", "ConcatFromSequence"), Phase.CLEAN)
def unpack_sequences(node: Node, new: Draft) -> Tensor | None:
    """Replace a sequence that is read at constant positions with plain tensors.

        before:  x -> SplitToSequence -> SequenceAt 0, SequenceAt 1
        after:   x -> Split

    A list that is built only to be joined becomes a Concat.
    """
    pieces, elements = pieces_of(node.inputs[0]), elements_of(node.inputs[0])
    length = len(pieces.widths if pieces else elements or ())
    if not length:
        return None
    if node.op == "SequenceLength":
        return new.constant(np.int64(length))
    if node.op == "ConcatFromSequence":
        if not elements:
            return None
        axis = node.attrs["axis"]
        parts = [_along(new, "Unsqueeze", x, axis) for x in elements] if node.attrs.get("new_axis") else elements
        return new.op("Concat", *parts, axis=axis)
    index = index_of(node, length)
    if index is None:
        return None
    return elements[index] if elements else pieces and _split(node, new, pieces)


def _split(node: Node, new: Draft, pieces: Pieces) -> Tensor:
    parts = new.split(pieces.source, pieces.widths, pieces.axis)
    for reader in node.inputs[0].users:
        index = index_of(reader, len(parts))
        if index is not None and reader.graph is node.graph and reader.rank >= node.rank:
            new.also[reader] = parts[index] if pieces.keeps_axis else _along(new, "Squeeze", parts[index], pieces.axis)
    return new.also.pop(node)


def _along(new: Draft, op: str, x: Tensor, axis: int) -> Tensor:
    return new.op(op, x, axes=[axis]) if new.opset < 13 else new.op(op, x, np.array([axis], np.int64))
