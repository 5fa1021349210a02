"""What one run of a graph costs, layer by layer, from its shapes alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from onnxrep.graph import Graph, Model, Node, Tensor
from onnxrep.graph.cost import is_counted, macs, moved, reads
from onnxrep.graph.ir import Shape
from onnxrep.graph.totals import count_parameters, is_parameter
from onnxrep.ops.traits import RANDOM, VIEWS


@dataclass
class LayerCost:
    """Traffic and memory are in bytes. None stands for a figure that the shapes do not give."""

    name: str
    op: str
    output_shape: Shape | None
    parameters: int  # one that several layers share counts at the first
    macs: int | None
    weight_traffic: int | None
    activation_traffic: int | None
    live_activations: int

    @property
    def is_sized(self) -> bool:
        return self.weight_traffic is not None and self.activation_traffic is not None


@dataclass
class Costs:
    """The totals over the layers. Where some layers' figures are unknown, they are lower bounds."""

    layers: int
    operators: dict[str, int]
    parameters: int
    macs: int
    weight_traffic: int
    activation_traffic: int
    peak_activations: int
    fp32_bytes: int
    int8_bytes: int
    layers_without_macs: int
    layers_without_size: int


def count(model: Model) -> tuple[Costs, list[LayerCost]]:
    """For a model whose inputs have a fixed size."""
    nodes, weights = _split(model.graph)
    seen: set[Tensor] = set()
    layers, kernels = [], 0
    for node, live in zip(nodes, _live_bytes(model.graph, nodes, weights)):
        own, arithmetic = list(_new_parameters(node, weights, seen)), macs(node) if is_counted(node) else None
        if arithmetic != 0 or node.op == "Gather":
            kernels += sum(tensor.size or 0 for tensor in own if (tensor.rank or 0) > 1)
        shape, parameters = node.output.shape if node.outputs else None, sum(tensor.size or 0 for tensor in own)
        op = node.op.removeprefix("::")
        layers.append(LayerCost(node.label, op, shape, parameters, arithmetic, *_traffic(node, weights), live))
    parameters = count_parameters(model)
    costs = Costs(
        layers=len(layers),
        operators=dict(sorted(Counter(layer.op for layer in layers).items())),
        parameters=parameters,
        macs=sum(layer.macs or 0 for layer in layers),
        weight_traffic=sum(layer.weight_traffic or 0 for layer in layers),
        activation_traffic=sum(layer.activation_traffic or 0 for layer in layers),
        peak_activations=max((layer.live_activations for layer in layers), default=0),
        fp32_bytes=4 * parameters,
        int8_bytes=kernels + 4 * (parameters - kernels),
        layers_without_macs=sum(layer.macs is None for layer in layers),
        layers_without_size=sum(not layer.is_sized for layer in layers),
    )
    return costs, layers


def _split(graph: Graph) -> tuple[list[Node], set[Tensor]]:
    """The nodes that run for each input, and the tensors that are the same for every input."""
    nodes, weights = [], {*graph.constants, graph.omitted}
    for node in graph.nodes:
        is_prepared = node.op not in RANDOM and not node.bodies and weights.issuperset(node.inputs)
        if is_prepared or all(tensor.is_constant for tensor in node.outputs):
            weights.update(node.outputs)
        else:
            nodes.append(node)
    return nodes, weights


def _new_parameters(node: Node, weights: set[Tensor], seen: set[Tensor]) -> Iterator[Tensor]:
    """The stored values behind a node's weights that no earlier node has read."""
    pending = [*reads(node), *(t for body in node.bodies for inner in body.with_bodies() for t in inner.constants)]
    while pending:
        tensor = pending.pop()
        if tensor not in seen:
            seen.add(tensor)
            if is_parameter(tensor):
                yield tensor
            elif tensor in weights and tensor.producer:
                pending += tensor.producer.inputs


def _total(figures: Sequence[int | None]) -> int | None:
    return None if None in figures else sum(filter(None, figures))


def _traffic(node: Node, weights: set[Tensor]) -> tuple[int | None, int | None]:
    """The bytes of weights that a node reads, and those of activations that it reads and writes."""
    sizes = {t: t.nbytes and t.nbytes * (elements or 0) // (t.size or 1) for t, elements in moved(node).items()}
    return (
        _total([size for tensor, size in sizes.items() if tensor in weights]),
        _total([size for tensor, size in sizes.items() if tensor not in weights]),
    )


def _live_bytes(graph: Graph, nodes: Sequence[Node], weights: set[Tensor]) -> Iterator[int]:
    """While each node runs: every activation that has been written and that it or a later node needs."""
    buffers = {tensor: tensor for tensor in graph.inputs}
    first, last = dict.fromkeys(graph.inputs, 0), dict.fromkeys(graph.inputs, 0)
    for step, node in enumerate(nodes):
        last.update((buffers[tensor], step) for tensor in reads(node) if tensor not in weights and tensor in buffers)
        for tensor in node.outputs:
            if node.op in VIEWS and tensor is node.output and node.inputs[0] in buffers:
                buffers[tensor] = buffers[node.inputs[0]]
            else:
                buffers[tensor], first[tensor], last[tensor] = tensor, step, step
    last.update((buffers[tensor], len(nodes)) for tensor in graph.outputs if tensor in buffers)
    changes = [0] * (len(nodes) + 2)
    for tensor, step in first.items():
        changes[step] += tensor.nbytes or 0
        changes[last[tensor] + 1] -= tensor.nbytes or 0
    return accumulate(changes)
