"""The linked graph: loading, constants, shapes, edits and saving."""

from onnxrep.graph.edit import Builder
from onnxrep.graph.ir import FLOATS, Graph, Model, Node, Tensor
from onnxrep.graph.load import ModelSource, load
from onnxrep.graph.record import Kept
from onnxrep.graph.save import Snapshot, snapshot

__all__ = [
    "FLOATS",
    "Builder",
    "Graph",
    "Kept",
    "Model",
    "ModelSource",
    "Node",
    "Snapshot",
    "Tensor",
    "load",
    "snapshot",
]
