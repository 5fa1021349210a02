"""To and from a caller's onnx-graphsurgeon graph."""

from __future__ import annotations

import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from onnxrep.errors import OnnxrepError, first_line
from onnxrep.graph.carried import doc_with_record


def export_graph(graph: gs.Graph) -> onnx.ModelProto:
    try:
        model = gs.export_onnx(graph, do_type_check=False)
    except Exception as error:  # it raises plain and its own exceptions alike
        raise OnnxrepError(f"onnx-graphsurgeon cannot export the graph: {first_line(error)}") from error
    # A graph has no IR version of its own, and the newest may be one that onnxruntime does not know yet.
    model.ir_version = max(helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True), 8)
    return model


def replace_content(graph: gs.Graph, model: onnx.ModelProto) -> None:
    """Give the graph the model's nodes. The caller's variables that survive stay the same objects."""
    fresh = gs.import_onnx(model)
    theirs = {name: tensor for name, tensor in graph.tensors().items() if isinstance(tensor, gs.Variable)}
    for node in graph.nodes:
        node.inputs.clear()
        node.outputs.clear()

    def own(tensors: list[gs.Tensor]) -> list[gs.Tensor]:
        return [theirs.get(tensor.name, tensor) if isinstance(tensor, gs.Variable) else tensor for tensor in tensors]

    for node in fresh.nodes:
        node.inputs, node.outputs = own(node.inputs), own(node.outputs)
    for mine, new in zip(own([*fresh.inputs, *fresh.outputs]), (*fresh.inputs, *fresh.outputs)):
        if mine is not new:
            mine.dtype, mine.shape = new.dtype, new.shape
    graph.nodes, graph.functions = fresh.nodes, fresh.functions
    graph.doc_string = doc_with_record(model)
    graph.inputs, graph.outputs = own(fresh.inputs), own(fresh.outputs)
