from __future__ import annotations

from collections import Counter

import numpy as np
from onnx import TensorProto

from onnxrep.graph import Node, Tensor
from onnxrep.graph.symbolic import FOLLOWED_OPS
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

_SEARCHED_NODES = 48


@rule(FOLLOWED_OPS, Phase.CLEAN, users_first=True)
def rebuild_shapes(node: Node, new: Draft) -> Tensor | None:
    """Pick a dynamic shape from one Shape, where that takes fewer nodes than the exporter's arithmetic.

    before:  Shape(x) -> Cast -> Gather, Gather -> Unsqueeze, Unsqueeze -> Concat -> Cast
    after:   Shape(x) -> Gather
    """
    wanted = node.output.symbolic
    if wanted is None or node.output.kept:
        return None
    fixed = list(dict.fromkeys(n for n in wanted.flat if isinstance(n, int)))
    cone = _upstream(node)
    for measure in (each for each in cone if each.op == "Shape" and each.output.symbolic is not None):
        known = measure.output.symbolic.tolist()  # type: ignore[union-attr]
        added = [n for n in fixed if n not in known]
        if not {*known, *added}.issuperset(wanted.flat):
            continue
        result = new.op("Concat", measure.output, np.array(added, np.int64), axis=0) if added else measure.output
        if wanted.tolist() != (known := known + added):
            places = np.array([known.index(n) for n in wanted.flat], np.int64).reshape(wanted.shape)
            result = new.op("Gather", result, places)
        if node.output.dtype != TensorProto.INT64:
            result = new.op("Cast", result, to=node.output.dtype)
        if len(new.nodes) < _freed(node, measure):
            return result
        new.nodes.clear()
    return None


def _upstream(root: Node) -> list[Node]:
    nodes = [root]
    for node in nodes:
        if node.op != "Shape" and len(nodes) < _SEARCHED_NODES:
            earlier = dict.fromkeys(t.producer for t in node.inputs[:_SEARCHED_NODES] if not t.is_constant)
            nodes += [each for each in earlier if each and each not in nodes]
    return nodes


def _freed(root: Node, stays: Node) -> int:
    """How many nodes only the root needs."""
    nodes, released = [root], Counter[Tensor]()
    for node in nodes:
        for tensor in dict.fromkeys(node.inputs) if node.op != "Shape" and len(nodes) < _SEARCHED_NODES else ():
            released[tensor] += 1
            is_free = released[tensor] == len(tensor.users) and not tensor.pins and not tensor.is_constant
            if is_free and tensor.producer and tensor.producer is not stays:
                nodes.append(tensor.producer)
    return len(nodes)
