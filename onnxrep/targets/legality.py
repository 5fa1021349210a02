"""The nodes that a target cannot run, each with its reason and the flag that would help."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping

from onnxrep.graph import Model, Node, Tensor
from onnxrep.report import Illegal
from onnxrep.targets.target import Target

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm")
_ABOUT_SIZES = ("dynamic", "run time", "unknown", "input sizes", "int64")
_MOST_NAMED = 16


def illegal_nodes(model: Model, target: Target, refusals: Mapping[Node, str] | None = None) -> list[Illegal]:
    """In the graph's order. `refusals` says why a node could not be lowered."""
    graph = model.graph
    reasons = {node: next(iter(found.values())) for node in graph.nodes if (found := target.objections(node))}
    for node, refusal in (refusals or {}).items():
        if node in reasons and reasons[node] not in refusal:
            reasons[node] += f", and {refusal}"
    cuts = _cuts(model, reasons) if reasons else {}
    is_dynamic = any(tensor.size is None for tensor in graph.inputs)
    illegal = []
    for node, reason in reasons.items():
        needs_sizes = is_dynamic and any(word in reason for word in _ABOUT_SIZES)
        hint = cuts.get(node) or ("--input-shape fixes the dynamic sizes" if needs_sizes else "")
        illegal.append(Illegal(node.label, node.op.removeprefix("::"), reason, hint))
    for what, tensors, hint in (("inputs", graph.inputs, ""), ("outputs", graph.outputs, "--outputs keeps fewer")):
        if len(tensors) > (most := target.limits.get(f"max_{what}", len(tensors))):
            illegal.append(Illegal("the model", what, f"it has {len(tensors)}, and the target's limit is {most}", hint))
    return illegal


def _cuts(model: Model, illegal: Collection[Node]) -> dict[Node, str]:
    """A hint for each node that would go if the graph ended after its last weights."""
    from onnxrep.heads import head_tensors
    from onnxrep.heads.tail import takes_a_mean

    graph = model.graph
    if "head" not in model.record and (maps := head_tensors(model)):
        body = _upstream(maps)
        return {node: "--cut-head ends the graph before it" for node in illegal if node not in body}
    weighted = (node for node in graph.nodes if node.op in _WEIGHTED)
    body = _upstream([node.output for node in weighted if not (node.op == "Conv" and takes_a_mean(node))])
    tail: dict[Node, None] = {}
    for node in graph.nodes:
        if node not in body and (node in illegal or any(tensor.producer in tail for tensor in node.inputs)):
            tail[node] = None
    read = (*(tensor for node in tail for tensor in node.inputs), *graph.outputs)
    ends = dict.fromkeys(t.name for t in read if t.producer and t.producer not in tail and not t.is_constant)
    if not 0 < len(ends) <= _MOST_NAMED:
        return {}
    return dict.fromkeys(tail, f"--outputs {shlex.quote(','.join(ends))} ends the graph before it")


def _upstream(tensors: list[Tensor]) -> set[Node]:
    nodes: set[Node] = set()
    while tensors:
        if (node := tensors.pop().producer) and node not in nodes:
            nodes.add(node)
            tensors += node.inputs
    return nodes
