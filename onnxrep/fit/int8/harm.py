"""How much noise in each channel would matter, estimated from the weights as if all errors were independent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from onnxrep.fit.int8.channels import carried_inputs
from onnxrep.fit.statistics import Range
from onnxrep.graph import Graph, Node, Tensor
from onnxrep.ops.linear import Linear

# Noise in a dead channel does nothing until it wakes the channel, so each also counts a little for its own sake.
OWN_SHARE = 0.01


def harms(graph: Graph, layers: Mapping[Node, Linear], ranges: Mapping[Tensor, Range]) -> dict[Tensor, np.ndarray]:
    """For each channel of the tensors in `ranges`, the harm done by noise of unit variance.

    At a layer's input it is scaled so that noise as large as the signal does a harm of one. Without that, the errors
    of the estimate would multiply from layer to layer.
    """
    found: dict[Tensor, np.ndarray] = {}
    passed_back: dict[Tensor, dict[Node, np.ndarray]] = defaultdict(dict)
    for node in reversed(graph.nodes):
        for tensor in (tensor for tensor in node.outputs if tensor in ranges):
            stats, known = ranges[tensor], passed_back[tensor]
            harm = sum(known.values(), np.zeros_like(stats.power))
            if tensor.pins or len(known) < len(tensor.users):
                harm += 1 / (stats.variance.sum() or 1)
            if any(user in layers for user in tensor.users):
                harm /= harm @ stats.variance or 1
            if node in layers:
                harm += np.divide(OWN_SHARE / len(harm), stats.power, out=np.zeros_like(harm), where=stats.power > 0)
            found[tensor] = harm * stats.active if node.op == "Relu" else harm
        if node.outputs and all(tensor in found for tensor in node.outputs):
            for tensor, harm in _at_inputs(node, np.concatenate([found[each] for each in node.outputs]), layers):
                passed_back[tensor][node] = harm
    return found


def _at_inputs(node: Node, harm: np.ndarray, layers: Mapping[Node, Linear]) -> Iterator[tuple[Tensor, np.ndarray]]:
    if node in layers:
        weight = layers[node].by_groups(layers[node].kernel())
        gains = np.einsum("goit,goit->goi", weight, weight, dtype=np.float64)
        yield node.inputs[0], np.einsum("goi,go->gi", gains, harm.reshape(len(weight), -1)).ravel()
        return
    start = 0
    for tensor in (node.inputs[place] for place in carried_inputs(node)):
        end = start + ((tensor.shape or ())[1] or 0)
        yield tensor, harm[start:end]
        start = end if node.op == "Concat" else 0
