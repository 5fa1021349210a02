"""What a swap saves on a chip."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxrep.algebra import CostModel
from onnxrep.graph import Graph
from onnxrep.graph.cost import cost_of
from onnxrep.ops.activation import Activation, activations_in


def saving(activation: Activation, costs: CostModel) -> float:
    """For each element. Where a chip states no prices, every Relu saves the same, and a hard gate nothing."""
    if not costs.activations:
        return float(activation.stand_in == "Relu")
    stand_ins = ("HardSigmoid", "Clip") if activation.kind == "Sigmoid" else ("Relu",)
    return max(_price(activation.kind, costs) - min(_price(each, costs) for each in stand_ins), 0)


def gate_is_cheapest_as_clip(costs: CostModel) -> bool:
    return _price("Clip", costs) < _price("HardSigmoid", costs)


def speed_up(graph: Graph, costs: CostModel) -> Callable[[Iterable[Activation]], float] | None:
    """A function of the activations that get swapped. None if the chip has no prices for them, or a size is unknown."""
    if not costs.activations:
        return None
    found = activations_in(graph)
    pieces = {node for each in found for node in each.nodes}
    rest = cost_of(*(node for node in graph.nodes if node not in pieces))
    if rest is None or not costs.price(rest) or not all(each.source.size for each in found):
        return None
    whole = costs.price(rest) + sum(_price(each.kind, costs) * (each.source.size or 0) for each in found)
    return lambda swapped: whole / (whole - sum(saving(each, costs) * (each.source.size or 0) for each in swapped))


def _price(kind: str, costs: CostModel) -> float:
    """A smooth curve that is not listed is a table, as a Sigmoid is."""
    is_table = kind in ("Swish", "Gelu", "Mish")
    return costs.activations.get(kind, costs.activations.get("Sigmoid", 1) if is_table else 1)
