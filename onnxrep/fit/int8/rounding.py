"""A float model in which any weights and activations can be rounded to 8 bits, without starting another session."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxrep.fit.int8.layers import ACTIVATION_STEPS
from onnxrep.fit.int8.ranges import Range
from onnxrep.graph import Model, Node, Tensor, snapshot
from onnxrep.graph.ir import Names
from onnxrep.graph.storage import NUMPY_TYPES
from onnxrep.regions import weights_of
from onnxrep.runtime.runner import Runner


class Rounding:
    """The weights are inputs, and an If at each activation rounds it or not. `ends` are the tensors to return."""

    def __init__(self, model: Model, layers: Sequence[Node], ranges: Mapping[Tensor, Range], ends: Sequence[str]):
        saved = snapshot(model)
        graph, names = saved.skeleton.graph, Names()
        names.taken = set(model.tensor_names.taken)
        self._weights = {layer: names.fresh("weight") for layer in layers}
        self._switches = {tensor: names.fresh("switch") for tensor in ranges}
        self._exact = {name: weights_of(layer.inputs[1]) for layer, name in self._weights.items()}
        graph.input.extend(helper.make_tensor_value_info(s, TensorProto.BOOL, []) for s in self._switches.values())

        writers = {name: proto for proto in graph.node for name in proto.output}
        for layer, name in self._weights.items():
            writers[layer.output.name].input[1] = name
            graph.input.append(helper.make_tensor_value_info(name, layer.inputs[1].dtype, layer.inputs[1].shape))
        rounded = {tensor.name: names.fresh("rounded") for tensor in ranges}
        for proto in graph.node:
            proto.input[:] = [rounded.get(name, name) for name in proto.input]
        for tensor, switch in self._switches.items():  # onnxruntime sorts the nodes itself
            graph.node.append(_switched_rounding(tensor, ranges[tensor], switch, rounded[tensor.name], names))
        self._ends = {name: rounded.get(name, name) for name in ends}
        self._runner = Runner(saved, list(self._ends.values()))

    def __call__(
        self, feed: Mapping[str, np.ndarray], weights: Mapping[Node, np.ndarray], activations: Collection[Tensor]
    ) -> dict[str, np.ndarray]:
        """Run with these weights in place of the layers' own, and these activations rounded."""
        switches = {name: np.array(tensor in activations) for tensor, name in self._switches.items()}
        replaced = {self._weights[layer]: values for layer, values in weights.items()}
        values = self._runner({**feed, **switches, **self._exact, **replaced})
        return {name: values[stand_in] for name, stand_in in self._ends.items()}


def _switched_rounding(tensor: Tensor, found: Range, switch: str, result: str, names: Names) -> onnx.NodeProto:
    """With operators that every opset has. It does not clip, since the range was measured on data like this."""
    kind = NUMPY_TYPES[tensor.dtype or TensorProto.FLOAT]
    span = float(found.highest.max(initial=0)) - float(found.lowest.min(initial=0))
    size = max(span / ACTIVATION_STEPS, float(np.finfo(kind).tiny)) if span else 1.0
    step, half, steps, raised, whole, changed, same = (names.fresh("rounding") for _ in range(7))

    def branch(*nodes: onnx.NodeProto) -> onnx.GraphProto:
        output = helper.make_tensor_value_info(nodes[-1].output[0], helper.np_dtype_to_tensor_dtype(kind), None)
        return helper.make_graph(nodes, output.name, [], [output])

    rounds = branch(
        helper.make_node("Constant", [], [step], value=numpy_helper.from_array(np.array(size, kind))),
        helper.make_node("Constant", [], [half], value=numpy_helper.from_array(np.array(0.5, kind))),
        helper.make_node("Div", [tensor.name, step], [steps]),
        helper.make_node("Add", [steps, half], [raised]),
        helper.make_node("Floor", [raised], [whole]),
        helper.make_node("Mul", [whole, step], [changed]),
    )
    leaves = branch(helper.make_node("Identity", [tensor.name], [same]))
    return helper.make_node("If", [switch], [result], then_branch=rounds, else_branch=leaves)
