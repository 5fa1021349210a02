"""A model as a fit sees it: steps of fixed size, of which any stretch can run with other weights and activations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxrep.errors import OnnxrepError
from onnxrep.fit.samples import batch_size
from onnxrep.fit.weights import Weights, free_weights
from onnxrep.graph import Model, Node, Snapshot, Tensor, load, snapshot
from onnxrep.graph.storage import NUMPY_TYPES, to_array
from onnxrep.ops.activation import Activation
from onnxrep.ops.linear import Linear
from onnxrep.rewrite.driver import Driver
from onnxrep.rewrite.rule import Pass
from onnxrep.runtime.pixels import image_input
from onnxrep.runtime.runner import Runner


@dataclass(frozen=True)
class Variant:
    """How a network differs from the original. Layers and activations go by the name of their output."""

    swapped: frozenset[str] = frozenset()
    weights: Mapping[str, Weights] = field(default_factory=dict)
    # A scale and a shift for each channel that a swapped activation reads, until the layers before it take them.
    scalings: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    unread: Mapping[str, np.ndarray] = field(default_factory=dict)  # the input channels that a layer must do without
    ranks: Mapping[str, int] = field(default_factory=dict)  # that the kernels of some layers have, and must keep


@dataclass(frozen=True, eq=False)
class Step:
    node: Node
    inputs: list[Tensor]
    layer: Linear | None = None
    weights: Weights | None = None  # the layer's, if a fit may change them
    activation: Activation | None = None

    @property
    def name(self) -> str:
        return self.node.output.name


class Network:
    """`steps` lead from the one input to `ends`, the tensors on which drift is measured.

    `clean` are the passes that fold what fixing the sizes makes constant. `activations` are those of `swappable`.
    """

    def __init__(
        self,
        model: Model,
        sample_shape: Sequence[int],
        ends: Sequence[str],
        clean: Sequence[Pass] = (),
        swappable: Collection[str] = (),
    ) -> None:
        batch = batch_size(model.graph.inputs[0])
        self.model = load(snapshot(model), {"": (batch, *sample_shape)})
        Driver(self.model).run(clean)
        graph = self.model.graph
        self.input, self.batch, self.ends, self.tensors = graph.inputs[0], batch, list(ends), graph.tensors()
        self.channel_axis: int | None = None  # of one sample, if that is an image
        with suppress(OnnxrepError):
            self.channel_axis = image_input(self.model)[1] - 1
        self._saved = snapshot(self.model)
        self._protos = {name: node for node in self._saved.skeleton.graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in self._saved.skeleton.graph.initializer}
        self._all_steps = [_step(node) for node in graph.nodes]
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in self.stretch([tensor.name for tensor in graph.outputs]):
            for tensor in step.inputs:
                self.readers[tensor.name].append(step)
        self.steps = self.stretch(ends)
        self.layers = {step.name: step.layer for step in self.steps if step.layer}
        self.free = {step.name: step.weights for step in self.steps if step.weights}
        self.activations = {s.name: s.activation for s in self.steps if s.activation and s.name in swappable}

    def stretch(self, wanted: Collection[str], known: Collection[str] = ()) -> list[Step]:
        """The steps that compute some tensors from others."""
        needed, found = set(wanted).difference(known), []
        for step in reversed(self._all_steps):
            if any(tensor.name in needed for tensor in step.node.outputs):
                found.append(step)
                needed.update(tensor.name for tensor in step.inputs if tensor.name and tensor.name not in known)
        return found[::-1]

    def sole_reader(self, name: str) -> Step | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.ends and not self.tensors[name].pins else None

    def channel_axis_of(self, activation: str) -> int:
        layer = self.layers.get(self.activations[activation].source.name)
        return layer.channel_axis if layer else int((self.tensors[activation].rank or 0) > 1)

    def weights(self, variant: Variant, layer: str) -> Weights:
        return variant.weights.get(layer) or self.free[layer]

    def runner(self, variant: Variant, wanted: Sequence[str], known: Collection[str] = ()) -> Runner:
        """A session for the stretch from the `known` tensors, or else the input, to the `wanted` ones."""
        source = self._saved.skeleton
        proto = onnx.ModelProto(
            ir_version=max(source.ir_version, 4), opset_import=source.opset_import, functions=source.functions
        )
        graph, steps = proto.graph, self.stretch(wanted, known)
        graph.name = "stretch"
        read = dict.fromkeys([*(tensor.name for step in steps for tensor in step.inputs), *wanted])
        for name in read:
            if name in known or name == self.input.name:
                tensor = self.tensors[name]
                graph.input.append(helper.make_tensor_value_info(name, tensor.dtype, tensor.shape))
        # A piece of an activation is a step of its own too if something else reads it.
        graph.node.extend({n.output[0]: n for step in steps for n in self._nodes(step, variant, graph)}.values())
        for name in dict.fromkeys([*read, *(name for node in graph.node for name in node.input)]):
            if name in self._saved.payloads:
                graph.initializer.append(numpy_helper.from_array(to_array(self._saved.payloads[name]), name))
            elif name in self._stored:
                graph.initializer.append(self._stored[name])
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted))
        return Runner(Snapshot(proto, {}), optimization="all")

    def _nodes(self, step: Step, variant: Variant, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
        name = step.name

        def constant(role: str, values: np.ndarray) -> str:
            return _constant(graph, step.node.output, role, values)

        source, inner = [tensor.name for tensor in step.inputs[:1]], f"{name} (inner)"
        if step.activation and name in variant.swapped:
            for op, values in zip(("Mul", "Add"), variant.scalings.get(name, ())):
                trailing = [1] * ((step.node.output.rank or 0) - 2) * (self.channel_axis_of(name) == 1)
                yield helper.make_node(op, [*source, constant(op, values.reshape(-1, *trailing))], [f"{inner} {op}"])
                source = [f"{inner} {op}"]
            yield helper.make_node(step.activation.stand_in, source, [name])
        elif step.activation:
            yield from (self._protos[node.output.name] for node in reversed(step.activation.nodes))
        elif step.layer and step.weights:
            kernel, bias = variant.weights.get(name) or step.weights
            if step.layer.axes:
                inputs = [*source, constant("kernel", kernel), constant("bias", bias)]
                yield helper.make_node("Conv", inputs, [name], **step.node.attrs)
            else:
                yield helper.make_node("MatMul", [*source, constant("kernel", kernel.T)], [inner])
                yield helper.make_node("Add", [inner, constant("bias", bias)], [name])
        else:
            yield self._protos[name]


def _step(node: Node) -> Step:
    if activation := Activation.at(node):
        return Step(node, [activation.source], activation=activation)
    layer = Linear.of(node)
    if layer and layer.has_weights:
        if layer.output.size and (weights := free_weights(layer)):
            return Step(node, [layer.source], layer, weights)
        if not layer.add:
            return Step(node, node.reads, layer)
    return Step(node, node.reads)


def _constant(graph: onnx.GraphProto, owner: Tensor, role: str, values: np.ndarray) -> str:
    typed = values.astype(NUMPY_TYPES[owner.dtype or onnx.TensorProto.FLOAT])
    graph.initializer.append(numpy_helper.from_array(typed, f"{owner.name} ({role})"))
    return graph.initializer[-1].name
