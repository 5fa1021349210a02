"""Counting a model's operators, parameters and arithmetic from its shapes."""

from __future__ import annotations

from collections import Counter

from onnxrep.graph import FLOATS, Model, Node, Tensor, load, snapshot
from onnxrep.graph.cost import macs
from onnxrep.graph.inputs import by_input_name, require_fit
from onnxrep.graph.symbolic import names_at
from onnxrep.options import Shapes
from onnxrep.report import Totals

ASSUMED_SIDE = 256


def is_parameter(tensor: Tensor) -> bool:
    """A stored weight, as opposed to an index or a shape."""
    return tensor.data is not None and (tensor.dtype in FLOATS or any(map(_is_quantized, tensor.users)))


def _is_quantized(node: Node) -> bool:
    return "Linear" in node.op or "Integer" in node.op


def count_parameters(model: Model) -> int:
    return sum(t.size or 0 for graph in model.graphs() for t in graph.constants if is_parameter(t))


def totals(model: Model, file_bytes: int, test_shapes: Shapes) -> Totals:
    operators = Counter(node.op.removeprefix("::") for graph in model.graphs() for node in graph.nodes)
    parameters = count_parameters(model)
    shapes = assumed_shapes(model, test_shapes)
    names = names_at({tensor: shapes[tensor.name] for tensor in model.graph.inputs if tensor.name in shapes})
    counts = [macs(node, names) for node in model.graph.nodes]
    if None in counts and shapes:  # a size that follows from no name may still follow from numbers
        counts = [macs(node) for node in load(snapshot(model), shapes).graph.nodes]
    total = None if None in counts else sum(filter(None, counts))
    return Totals(dict(sorted(operators.items())), operators.total(), parameters, total, file_bytes, [*shapes.values()])


def assumed_shapes(model: Model, given: Shapes) -> dict[str, list[int]]:
    """A size to count at, for each dynamic input: the one given, or else one sample with sides of ASSUMED_SIDE."""
    inputs = model.graph.inputs
    given = by_input_name(given, [tensor.name for tensor in inputs], "--test-input-shape")
    for tensor in (tensor for tensor in inputs if tensor.name in given and tensor.info):
        require_fit(tensor.info, given[tensor.name])  # type: ignore[arg-type]
    return {
        tensor.name: list(
            given.get(tensor.name) or [n or (ASSUMED_SIDE if i else 1) for i, n in enumerate(tensor.shape)]
        )
        for tensor in inputs
        if tensor.shape is not None and None in tensor.shape
    }
