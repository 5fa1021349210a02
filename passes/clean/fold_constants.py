from __future__ import annotations

from collections import Counter

from onnxrep.graph import Node, Tensor
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

NODE_BYTES = 64  # about what a node takes in the file, with its names
SEARCHED_NODES = 512


@rule(phase=Phase.CLEAN, users_first=True)
def fold_constants(node: Node, new: Draft) -> list[Tensor] | None:
    """Replace constant subgraphs and static shape arithmetic with their values.

        before:  Shape(x) -> Gather -> Div -> Slice(x, ...)
        after:   Slice(x, constant)

    A value is stored only if it is no larger than the nodes and weights that it frees, so an Expand or a
    ConstantOfShape stays and the file never grows. A dynamic dimension is never folded, nor are QuantizeLinear,
    DequantizeLinear and random operators.
    """
    if not node.outputs or not all(tensor.is_constant for tensor in node.outputs):
        return None
    if not _frees(node, sum(tensor.nbytes or 0 for tensor in node.outputs if tensor.users or tensor.pins)):
        return None
    values = [tensor.value for tensor in node.outputs]
    return None if any(value is None for value in values) else [new.constant(value) for value in values]


def _frees(root: Node, needed: int) -> bool:
    """Whether removing the node removes that many bytes from the file."""
    released: Counter[Tensor] = Counter()
    pending = [root]
    for _ in range(SEARCHED_NODES):
        needed -= NODE_BYTES
        if needed <= 0 or not pending:
            break
        for tensor in dict.fromkeys(pending.pop().inputs):
            released[tensor] += 1
            if tensor.is_constant and not tensor.pins and released[tensor] == len(tensor.users):
                if tensor.producer is None:
                    needed -= tensor.nbytes or 0
                elif len(tensor.producer.outputs) == 1:
                    pending.append(tensor.producer)
    return needed <= 0
