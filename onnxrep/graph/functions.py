"""Local functions that are handed their weights, as PyTorch's modules are when they are exported as functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import onnx

from onnxrep.graph.ir import bodies_of

MOST_INLINED_NODES = 1_000_000
_FOLDABLE = frozenset({"Conv", "ConvTranspose", "BatchNormalization"})
Key = tuple[str, str]


def inline_weighted(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Each call has other weights, so there is nothing to merge in the function itself, only in a copy for the call."""
    bodies = {(function.domain, function.name): list(_nodes(function.node)) for function in proto.functions}
    chosen = [key for key, nodes in bodies.items() if _takes_weights(nodes)]
    callers = defaultdict(set)
    for key, nodes in bodies.items():
        for node in nodes:
            callers[node.domain, node.op_type].add(key)
    for key in chosen:
        chosen += callers.pop(key, set()).difference(chosen)
    if not chosen or len(bodies) < len(proto.functions) or not _stays_small(proto, {k: bodies[k] for k in chosen}):
        return proto
    from onnx import inliner

    with suppress(RuntimeError, ValueError, onnx.checker.ValidationError):  # such as a function of another opset
        return inliner.inline_selected_functions(proto, chosen)
    return proto


def _nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from _nodes(body.node)


def _takes_weights(nodes: list[onnx.NodeProto]) -> bool:
    own = {name for node in nodes if node.op_type != "Identity" for name in node.output}
    return any(node.op_type in _FOLDABLE and not own.issuperset(filter(None, node.input[1:])) for node in nodes)


def _stays_small(proto: onnx.ModelProto, bodies: dict[Key, list[onnx.NodeProto]]) -> bool:
    """Nested calls multiply, and recursive ones never end."""
    pending, count = list(_nodes(proto.graph.node)), 0
    while pending and count < MOST_INLINED_NODES:
        node = pending.pop()
        body = bodies.get((node.domain, node.op_type), ())
        pending += body
        count += len(body)
    return not pending
