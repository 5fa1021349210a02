"""How a network's ends depend on every tensor, from one pass forward in onnxruntime and one backward in numpy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from onnxrep.fit.adjoints import Adjoints
from onnxrep.graph import FLOATS, Model, Node, Snapshot, Tensor, snapshot
from onnxrep.graph.storage import NUMPY_TYPES
from onnxrep.ops.traits import ARITHMETIC, MEASURING, UNARY
from onnxrep.runtime.feeds import Feed
from onnxrep.runtime.runner import Runner

RELATIVE_STEP, LEAST_STEP = 4e-3, 1e-6
_DIFFERENCED = (UNARY | ARITHMETIC) - {
    "Add",
    "Sub",
    "Sum",
    "Mul",
    "Div",
    "Relu",
    "Clip",
    "Sigmoid",
}  # these have formulas


class Gradients:
    """A slope is a finite difference that the forward pass takes too, so an activation needs no formula."""

    def __init__(self, model: Model, extended: Snapshot | None = None, probes: Sequence[str] = ()) -> None:
        """`extended` is a copy of the model with further nodes, whose `probes` the forward pass returns too."""
        graph = model.graph
        self._nodes = [node for node in graph.nodes if node.op not in MEASURING and any(map(varies, node.outputs))]
        saved, self._adjoints = extended or snapshot(model).copy(), Adjoints()
        self._slopes = {
            (node, place): _add_slope(saved, node, place)
            for node in self._nodes
            if node.op in _DIFFERENCED
            for place, tensor in enumerate(node.inputs)
            if varies(tensor)
        }
        computed = (
            t for node in self._nodes for t in (*node.inputs, *node.outputs) if t.producer and not t.is_constant
        )
        self._runner = Runner(saved, [*(t.name for t in computed if t.name), *self._slopes.values(), *probes])

    def forward(self, feed: Feed) -> dict[str, np.ndarray]:
        return {**feed, **self._runner(feed)}

    def backward(
        self, values: Mapping[str, np.ndarray], seeds: Mapping[Tensor, np.ndarray]
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        """The gradient of each tensor that leads to the seeded ones, from the last to the first."""
        pending = dict(seeds)
        for node in reversed(self._nodes):
            given = [pending.pop(tensor, None) for tensor in node.outputs]
            if all(each is None for each in given):
                continue
            yield from ((tensor, each) for tensor, each in zip(node.outputs, given) if each is not None)
            inputs = [t.value if t.is_constant else values.get(t.name) for t in node.inputs]
            outputs = [values.get(tensor.name) for tensor in node.outputs]
            for place, tensor in enumerate(node.inputs):
                if not varies(tensor) or not values[tensor.name].size:
                    continue
                if slope := self._slopes.get((node, place)):
                    found = given[0] * values[slope]
                else:
                    found = self._adjoints.of(node, place, inputs, outputs, given)
                found = _summed_to(found, values[tensor.name].shape)
                pending[tensor] = pending[tensor] + found if tensor in pending else found
        yield from pending.items()


def varies(tensor: Tensor) -> bool:
    """Whether it holds floats that depend on the input."""
    return bool(tensor.name) and tensor.dtype in FLOATS and not tensor.is_constant


def _add_slope(saved: Snapshot, node: Node, place: int) -> str:
    """Adds the nodes for `(f(x + step) - f(x)) / step`, and returns the name of that."""
    graph, x = saved.skeleton.graph, node.inputs[place]

    def add(op: str, inputs: Sequence[str], role: str, **attrs: Any) -> str:
        graph.node.append(helper.make_node(op, inputs, [name := f"{node.output.name} ({role} {place})"], **attrs))
        return name

    def number(value: float) -> str:
        return add("Constant", [], str(value), value=numpy_helper.from_array(np.array(value, NUMPY_TYPES[x.dtype])))

    relative = add("Mul", [add("Abs", [x.name], "size"), number(RELATIVE_STEP)], "share")
    step = add("Add", [relative, number(LEAST_STEP)], "step")
    inputs = [tensor.name for tensor in node.inputs]
    inputs[place] = add("Add", [x.name, step], "moved")
    return add(
        "Div", [add("Sub", [add(node.op, inputs, "again", **node.attrs), node.output.name], "rise"), step], "slope"
    )


def _summed_to(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    lead = gradient.ndim - len(shape)
    axes = tuple(axis for axis in range(gradient.ndim) if axis < lead or shape[axis - lead] == 1)
    return gradient.sum(axes).reshape(shape)
