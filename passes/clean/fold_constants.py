from __future__ import annotations

from collections import Counter

from onnxrep.graph import Graph, Node, Tensor
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

NODE_BYTES = 64  # about what a node takes in the file, with its names
SEARCHED_NODES = 512
LEAST_ALLOWANCE = 1_000_000


@rule(phase=Phase.CLEAN, users_first=True)
def fold_constants(node: Node, new: Draft) -> list[Tensor] | None:
    """Replace constant subgraphs and static shape arithmetic with their values.

        before:  Shape(x) -> Gather -> Div -> Slice(x, ...)
        after:   Slice(x, constant)

    Values that are larger than what they free, such as a detector's grids, may add 1 MB or 1 % of the weights in all,
    whichever is more. One that alone is larger stays an Expand or a ConstantOfShape, and the others are stored only if
    all of them fit, so that a second run adds nothing. A dynamic dimension is never folded, nor are QuantizeLinear,
    DequantizeLinear and random operators.
    """
    if not _is_constant(node):
        return None
    if not _frees(node, size := _stored_bytes(node)):
        if "affordable" not in new.memo:
            new.memo["affordable"] = _affordable(new.graph)
        if node not in new.memo["affordable"]:
            return None
        new.graph.model.grown_bytes += size
    values = [tensor.value for tensor in node.outputs]
    return None if any(value is None for value in values) else [new.constant(value) for value in values]


def _is_constant(node: Node) -> bool:
    return bool(node.outputs) and all(tensor.is_constant for tensor in node.outputs)


def _stored_bytes(node: Node) -> int:
    return sum(tensor.nbytes or 0 for tensor in node.outputs if tensor.users or tensor.pins)


def _affordable(graph: Graph) -> set[Node]:
    """The nodes of the main graph whose values may grow the file."""
    if graph is not graph.model.graph:
        return set()
    weights = sum(tensor.nbytes or 0 for tensor in graph.constants)
    allowance = max(LEAST_ALLOWANCE, weights // 100)
    folded: set[Node] = set()
    growing: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        if node.dead or not _is_constant(node):
            continue
        size = _stored_bytes(node)
        if all(not t.pins and folded.issuperset(t.users) for t in node.outputs) or _frees(node, size):
            folded.add(node)
        elif size <= allowance:
            folded.add(node)
            growing[node] = size
        elif size <= (weights + allowance) // 100:
            return set()  # it would fit the allowance of the grown file
    return set(growing) if graph.model.grown_bytes + sum(growing.values()) <= allowance else set()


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
