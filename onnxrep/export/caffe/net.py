"""A legal graph as a Caffe network: its layers, their names, and its two files."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from google.protobuf import text_format

from onnxrep.errors import OnnxrepError, Refusal, first_line
from onnxrep.export.caffe.layers import CaffeLayer, is_absorbed, layer_of
from onnxrep.export.caffe.names import CaffeNames
from onnxrep.export.caffe.schema import NetMessage
from onnxrep.export.caffe.swap import reverse_channels, reversing_layer
from onnxrep.graph import Graph, Tensor
from onnxrep.graph.read import PROTOBUF_LIMIT

_ACTIVATIONS = frozenset({"ReLU", "PReLU", "Sigmoid", "TanH"})
# Their top is memory of its own. That of a Reshape or a Flatten is their bottom's, which others may still read.
_MAY_BE_OVERWRITTEN = frozenset({"Convolution", "Deconvolution", "InnerProduct", "Eltwise", "Scale", "Power"})


class Net:
    """A layer is named after what it computes, and a blob after the first layer that writes it."""

    def __init__(self, graph: Graph, name: str, swap: bool = False) -> None:
        """With `swap`, it takes the channels of its one input in the reverse order."""
        self.name = CaffeNames().fresh(name)
        self.inputs = [x for x in graph.inputs if x.users or x in graph.outputs]  # Caffe would output any other
        self.layers = [
            CaffeLayer("Input", [], [x], {"input_param": {"shape": [{"dim": x.shape}]}}, node=x.name)
            for x in self.inputs
        ]
        self.views: dict[Tensor, Tensor] = {}  # a top that only Caffe needs, and the ONNX tensor whose values it has
        for node in graph.nodes:
            if not node.output.is_constant and not is_absorbed(node):
                try:
                    self._append(layer_of(node))
                except Refusal as refusal:
                    raise OnnxrepError(f"cannot write the node {node.label!r} for Caffe: {refusal}") from None
        self.outputs = [self._as_output(tensor) for tensor in dict.fromkeys(graph.outputs)]
        self.reversed: set[Tensor] = set()  # the tops whose channels are in the reverse of the ONNX tensor's order
        if swap:
            self._reverse_input()
        self.names = self._names()
        for layer in self.layers:
            layer.name = self.names[layer.tops[0]]
        self.blobs = self._blobs()
        # The board numbers the outputs in the order of their layers.
        places = {self.blobs[top]: place for place, top in enumerate(self.outputs)}
        self.layers.sort(key=lambda layer: places.get(self.blobs[layer.tops[0]], -1))

    def _append(self, layer: CaffeLayer) -> None:
        if layer.type == "Scale" and len(layer.bottoms) == 2:  # it takes its gate without the axes of size 1
            gate = layer.bottoms[1]
            layer.bottoms[1] = self._view("Flatten", gate, f"{gate.name}/flat", (gate.shape or ())[:2])
        self.layers.append(layer)

    def _view(self, kind: str, source: Tensor, name: str, shape: Any) -> Tensor:
        top = Tensor(name, source.graph, source.dtype, shape)
        self.views[top] = source
        self.layers.append(CaffeLayer(kind, [source], [top]))
        return top

    def _as_output(self, tensor: Tensor) -> Tensor:
        """Caffe's outputs are the blobs that no layer reads, so one that is read as well is copied."""
        if tensor.is_constant:
            raise OnnxrepError(f"the output {tensor.name!r} is a constant, which Caffe cannot hold; --outputs drops it")
        is_last = not tensor.users and tensor.producer is not None and len(tensor.producer.outputs) == 1
        return tensor if is_last else self._view("Power", tensor, tensor.name, tensor.shape)

    def _reverse_input(self) -> None:
        """In the weights of the first layers if they have any, and otherwise by a convolution of its own."""
        (image,) = self.inputs
        self.reversed = reverse_channels(self.layers, image, self.outputs)
        if not self.reversed:
            self.reversed = {image}
            top = Tensor(f"{image.name}/rgb", image.graph, image.dtype, image.shape)
            self.views[top] = image
            for layer in self.layers:
                layer.bottoms = [top if bottom is image else bottom for bottom in layer.bottoms]
            self.layers.insert(1, reversing_layer(image, top))

    def in_order(self, top: Tensor, values: np.ndarray) -> np.ndarray:
        """An ONNX tensor's values as its top holds them."""
        return np.ascontiguousarray(values[:, ::-1]) if top in self.reversed else values

    def _names(self) -> dict[Tensor, str]:
        """A fused convolution's tensor is named after the norm or the sum that it took in, so its node names it."""
        wishes = {top: top.name for top in (*self.inputs, *self.outputs)}
        for layer in self.layers:
            for top in layer.tops:
                wishes.setdefault(top, layer.node if layer.node and layer.type == "Convolution" else top.name)
        names = CaffeNames()
        return {top: names.fresh(wish) for top, wish in wishes.items()}

    def _blobs(self) -> dict[Tensor, str]:
        """An activation overwrites its bottom where nothing else needs that."""
        blobs, readers = dict(self.names), Counter(bottom for layer in self.layers for bottom in layer.bottoms)
        writable = {layer.tops[0] for layer in self.layers if layer.type in _MAY_BE_OVERWRITTEN}
        for layer in self.layers:
            if layer.type in _ACTIVATIONS and layer.bottoms[0] in writable and readers[layer.bottoms[0]] == 1:
                blobs[layer.tops[0]] = blobs[layer.bottoms[0]]
        return blobs

    def onnx_name(self, top: Tensor) -> str:
        return self.views.get(top, top).name

    def _message(self) -> Any:
        message = NetMessage(name=self.name)
        for layer in self.layers:
            bottoms, tops = ([self.blobs[tensor] for tensor in side] for side in (layer.bottoms, layer.tops))
            try:
                message.layer.add(name=layer.name, type=layer.type, bottom=bottoms, top=tops, **layer.params)
            except ValueError as error:  # its sizes have 32 bits
                raise OnnxrepError(f"cannot write the node {layer.node!r} for Caffe: {first_line(error)}") from None
        return message

    def prototxt(self) -> bytes:
        return text_format.MessageToBytes(self._message())

    def caffemodel(self) -> bytes:
        if sum(4 * blob.size + 1024 for layer in self.layers for blob in layer.blobs) > PROTOBUF_LIMIT:
            raise OnnxrepError("the weights take over 2 GB, which a caffemodel cannot hold")
        message = self._message()
        for entry, layer in zip(message.layer, self.layers):
            for blob in layer.blobs:
                entry.blobs.add(data=np.asarray(blob, "<f4").tobytes(), shape={"dim": blob.shape})
        return message.SerializeToString()

    def table(self) -> dict[str, Any]:
        """From ONNX names to Caffe's for the inputs and outputs, and back for each layer."""
        rows = [
            {
                "layer": layer.name,
                "type": layer.type,
                "top": self.blobs[top],
                "shape": list(top.shape or ()),
                "onnx_node": layer.node,
                "onnx_tensor": self.onnx_name(top),
            }
            for layer in self.layers
            for top in layer.tops
        ]
        inputs, outputs = ({top.name: self.blobs[top] for top in side} for side in (self.inputs, self.outputs))
        swapped = [x.name for x in self.inputs if x in self.reversed]
        return {"inputs": inputs, "swapped_inputs": swapped, "outputs": outputs, "layers": rows}
