"""Local functions that are handed their weights, as PyTorch's modules are when they are exported as functions."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

import onnx

from onnxrep.graph.ir import nested_nodes

MOST_INLINED_NODES = 1_000_000
_FOLDABLE = frozenset({"Conv", "ConvTranspose", "BatchNormalization"})
Key = tuple[str, str, str]


def inline_weighted(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Each call has other weights, so nothing can merge in the function itself, only in a copy for that call.

    The other functions of such a model go too, since they would hide the shapes between the layers.
    """
    return (
        inline_all(proto) if any(_takes_weights(list(nested_nodes(each.node))) for each in proto.functions) else proto
    )


def inline_all(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model without local functions, or as it is where that cannot be done."""
    bodies = {(each.domain, each.name, each.overload): list(nested_nodes(each.node)) for each in proto.functions}
    if not bodies or not _stays_small(proto, bodies):
        return proto
    from onnx import inliner

    with suppress(RuntimeError, ValueError, onnx.checker.ValidationError):  # such as a function of another opset
        return inliner.inline_local_functions(_with_defaults_stated(proto))
    return proto


def _with_defaults_stated(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose calls state every default attribute, since the inliner drops those that they leave out.

    A call may pass on an attribute that its own caller left out, so a function is copied for each set that it is given.
    """
    if not any(function.attribute_proto for function in source.functions):
        return source
    proto = onnx.ModelProto()
    proto.CopyFrom(source)
    functions = {(each.domain, each.name, each.overload): each for each in source.functions}
    names: dict[tuple[Key, frozenset[str]], str] = {}
    taken = {each.name for each in source.functions}
    del proto.functions[:]
    pending: list[tuple[Iterable[onnx.NodeProto], frozenset[str]]] = [(proto.graph.node, frozenset())]
    while pending:
        nodes, given = pending.pop()
        for call in nested_nodes(nodes):
            if (function := functions.get(key := (call.domain, call.op_type, call.overload))) is None:
                continue
            for index, attribute in reversed(list(enumerate(call.attribute))):
                if attribute.ref_attr_name and attribute.ref_attr_name not in given:
                    del call.attribute[index]
            stated = {attribute.name for attribute in call.attribute}
            call.attribute.extend(default for default in function.attribute_proto if default.name not in stated)
            variant = key, frozenset(attribute.name for attribute in call.attribute)
            if variant not in names:
                copy = proto.functions.add()
                copy.CopyFrom(function)
                while copy.name in taken:
                    copy.name += f"_{len(names)}"
                names[variant] = copy.name
                taken.add(copy.name)
                pending.append((copy.node, variant[1]))
            call.op_type = names[variant]
    return proto


def _takes_weights(nodes: list[onnx.NodeProto]) -> bool:
    own = {name for node in nodes if node.op_type != "Identity" for name in node.output}
    return any(node.op_type in _FOLDABLE and not own.issuperset(filter(None, node.input[1:])) for node in nodes)


def _stays_small(proto: onnx.ModelProto, bodies: dict[Key, list[onnx.NodeProto]]) -> bool:
    """Nested calls multiply, and recursive ones never end."""
    pending, count = list(nested_nodes(proto.graph.node)), 0
    while pending and count < MOST_INLINED_NODES:
        node = pending.pop()
        body = bodies.get((node.domain, node.op_type, node.overload), ())
        pending += body
        count += len(body)
    return not pending
