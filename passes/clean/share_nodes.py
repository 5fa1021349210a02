from __future__ import annotations

from collections.abc import Hashable

from onnxrep.graph import Node, Tensor
from onnxrep.ops.traits import QUANTISING, RANDOM
from onnxrep.regions.twins import recipe, setting
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

_APART = RANDOM | QUANTISING | {"DequantizeLinear", "Dropout", "Identity"}


@rule(phase=Phase.CLEAN, late=True)
def share_nodes(node: Node, new: Draft) -> list[Tensor] | None:
    """Compute once what is computed twice.

        before:  x -> Slice -> Exp -> a
                 x -> Slice -> Exp -> b
        after:   x -> Slice -> Exp -> a, which is b

    Shape arithmetic is shared whenever its value is the same at every input size. The pass waits until nothing else
    matches, since a shared layer could no longer absorb the norm after it. Random operators stay apart, and so do
    QuantizeLinear, DequantizeLinear and the nodes between such a pair.
    """
    if node.op in _APART or "::" in node.op or node.bodies or not node.inputs:
        return None
    if (sizes := node.output.symbolic) is not None:
        twin = new.memo.setdefault((node.output.dtype, sizes.shape, *sizes.flat), node)
    else:
        # Most nodes are alone in reading their activations, and their constants need not be read.
        first = new.memo.setdefault((node.op, frozenset(t for t in node.inputs if not t.is_constant)), node)
        if first is node:
            return None
        new.memo.setdefault(_key(first), first)
        twin = new.memo.setdefault(_key(node), node)
    return None if twin is node or twin.dead or _stays_apart(node) or _stays_apart(twin) else [*twin.outputs]


def _key(node: Node) -> Hashable:
    if node.op in ("Add", "Mul"):
        return node.op, None, frozenset(map(setting, node.inputs))
    return recipe(node), setting(node.inputs[0]), *(bool(tensor.name) for tensor in node.outputs)


def _stays_apart(node: Node) -> bool:
    """A runtime runs a node in integers only if it has its own quantizers on both sides."""
    is_fed = any(t.producer and t.producer.op == "DequantizeLinear" for t in node.inputs)
    return any(t.kept or (is_fed and any(user.op in QUANTISING for user in t.users)) for t in node.outputs)
