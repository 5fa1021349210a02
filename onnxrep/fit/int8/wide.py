"""The few tensors that should have 16 bits."""

from __future__ import annotations

from collections.abc import Mapping

from onnxrep.fit.gradient import varies
from onnxrep.fit.int8.calibrated import Calibrated
from onnxrep.graph import Node, Tensor
from onnxrep.graph.cost import macs
from onnxrep.ops.traits import MOVING

MOST_SHARE = 0.1  # of the arithmetic
ENOUGH = 0.004  # a total harm that needs no wide tensor
LEAST_SHARE = 0.02  # of the total harm, for a tensor to be worth converting to and from
MIXED = 2  # the ratio of two ranges that should not share a scale


def wide_tensors(calibrated: Calibrated, harms: Mapping[Tensor, float]) -> tuple[list[Tensor], float]:
    """The worst first, and the share of the arithmetic in the layers that write or read them."""
    work = {layer.node: macs(layer.node) or layer.weight.size or 0 for layer in calibrated.layers}
    whole, total = sum(work.values()) or 1, sum(harms.values())
    chosen: list[Tensor] = []
    layers: set[Node] = set()

    def share(nodes: set[Node]) -> float:
        return sum(work.get(node, 0) for node in nodes) / whole

    left = {t: _neighbours(calibrated, t) for t, harm in harms.items() if harm > LEAST_SHARE * total and t.producer}
    while total > ENOUGH and (left := {t: near for t, near in left.items() if share(layers | near) <= MOST_SHARE}):
        best = max(left, key=lambda tensor: harms[tensor] / (share(left[tensor] - layers) + MOST_SHARE / 10))
        chosen.append(best)
        layers |= left.pop(best)
        total -= harms[best]
    return sorted(chosen, key=lambda tensor: -harms[tensor]) + _mixed_outputs(calibrated), share(layers)


def _neighbours(calibrated: Calibrated, tensor: Tensor) -> set[Node]:
    """The nodes that write and read it, with those that a chip joins to them."""
    found: set[Node] = set()
    written, read = [tensor], [tensor]
    for each in written:
        if maker := each.producer:
            found.add(maker)
            is_table = each in calibrated.within_gates or any(each is gate.output for gate in calibrated.gates)
            written += [t for t in maker.inputs if varies(t) and (is_table or maker.op in calibrated.quantizer.fuses)]
    for each in read:
        found.update(each.users)
        read += [t for user in each.users if user.op in MOVING - {"Concat"} for t in user.outputs]
    return found


def _mixed_outputs(calibrated: Calibrated) -> list[Tensor]:
    """From a Concat of unlike ranges, such as boxes and scores, to the outputs, if only moves lie between."""
    graph = calibrated.model.graph
    found: dict[Tensor, None] = {}
    final = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op in MOVING and all(t in final and all(u.output in final for u in t.users) for t in node.outputs):
            final.update(filter(varies, node.inputs))
    for node in (node for node in graph.nodes if node.op in MOVING and node.output in final):
        steps = [
            float(calibrated.grid(_gridded(calibrated, t)).step)
            for t in node.inputs
            if _gridded(calibrated, t) in calibrated.rounded
        ]
        if any(t in found for t in node.inputs) or (node.op == "Concat" and steps and max(steps) > MIXED * min(steps)):
            found |= dict.fromkeys(filter(varies, node.outputs))
    return list(found)


def _gridded(calibrated: Calibrated, tensor: Tensor) -> Tensor:
    """The tensor whose grid it has."""
    while tensor not in calibrated.rounded and tensor.producer and tensor.producer.op in MOVING:
        tensor = tensor.producer.inputs[0]
    return tensor
