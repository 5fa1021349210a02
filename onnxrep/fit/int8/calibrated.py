"""A model as a quantizer would leave it, run in floats."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxrep.errors import CannotCheck
from onnxrep.fit.gradient import varies
from onnxrep.fit.int8.quantizer import Grid, gates_of, layers_of, rounded_kernel, rounded_tensors
from onnxrep.fit.statistics import Extremes, measure_extremes
from onnxrep.graph import Model, Snapshot, Tensor, snapshot
from onnxrep.graph.storage import NUMPY_TYPES
from onnxrep.runtime.feeds import Feed
from onnxrep.runtime.runner import Runner
from onnxrep.targets.quantizer import Quantizer

_DOMAIN = "com.microsoft"  # its QuantizeLinear runs at any opset


class Calibrated:
    """A model with the ranges that a quantizer would find. It is void once the model is edited."""

    def __init__(self, model: Model, quantizer: Quantizer, feeds: Iterable[Feed], count: int) -> None:
        graph = model.graph
        self.model, self.quantizer, self.layers, self.gates = model, quantizer, layers_of(graph), gates_of(graph)
        self.rounded = rounded_tensors(graph, quantizer, self.gates)
        self.within_gates = {node.output for gate in self.gates for node in gate.nodes[1:]}
        ends = (end for layer in self.layers for end in (layer.source, layer.output) if varies(end))
        self.extremes = measure_extremes(model, list(dict.fromkeys([*self.rounded, *ends])), feeds, count)
        for tensor, (floor, ceiling) in self.rounded.items():
            lowest, highest = self.extremes[tensor]
            self.extremes[tensor] = Extremes(np.maximum(lowest, floor), np.minimum(highest, ceiling))

    def grid(self, tensor: Tensor) -> Grid:
        lowest, highest = self.extremes[tensor]
        return Grid.between(lowest.min(), highest.max())

    def simulation(
        self, wide: Collection[Tensor] = (), probes: Sequence[str] = (), quantizer: Quantizer | None = None
    ) -> Runner:
        """The tensors in `wide` are not rounded."""
        saved = snapshot(self.model).copy()
        graph = saved.skeleton.graph
        writers = {name: node for node in graph.node for name in node.output}
        for layer in self.layers:
            kernel = layer.stored(rounded_kernel(layer.kernel(), quantizer or self.quantizer))
            name = writers[layer.node.output.name].input[1] = f"{layer.node.output.name} (kernel)"
            add_constant(saved, name, kernel.astype(NUMPY_TYPES[layer.weight.dtype]))
        _round(saved, {tensor: self.grid(tensor) for tensor in self.rounded if tensor not in wide})
        try:
            return Runner(saved, probes)
        except CannotCheck as cause:
            raise CannotCheck(f"onnxruntime cannot run the simulation: {cause}") from None


def add_constant(saved: Snapshot, name: str, values: np.ndarray) -> str:
    saved.skeleton.graph.node.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values)))
    return name


def _round(saved: Snapshot, grids: Mapping[Tensor, Grid]) -> None:
    """onnxruntime sorts the nodes itself."""
    graph = saved.skeleton.graph
    if all(each.domain != _DOMAIN for each in saved.skeleton.opset_import):
        saved.skeleton.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    after = {tensor.name: f"{tensor.name} (rounded)" for tensor in grids if not tensor.producer}
    before = {tensor.name: f"{tensor.name} (unrounded)" for tensor in grids if tensor.producer}
    for node in graph.node:
        node.input[:] = [after.get(name, name) for name in node.input]
        node.output[:] = [before.get(name, name) for name in node.output]
    for tensor, grid in grids.items():
        name = tensor.name
        step = add_constant(saved, f"{name} (step)", grid.step.astype(np.float32))
        zero = add_constant(saved, f"{name} (zero)", np.asarray(-grid.least).astype(np.uint8))
        chain = [
            helper.make_node(op, ["", step, zero], [""], domain=_DOMAIN)
            for op in ("QuantizeLinear", "DequantizeLinear")
        ]
        if tensor.dtype != TensorProto.FLOAT:
            chain = [_cast(TensorProto.FLOAT), *chain, _cast(tensor.dtype)]
        links = [before.get(name, name), *(f"{name} ({i})" for i in range(1, len(chain))), after.get(name, name)]
        for node, source, result in zip(chain, links, links[1:]):
            node.input[0], node.output[0] = source, result
        graph.node.extend(chain)


def _cast(dtype: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [""], [""], to=dtype)
