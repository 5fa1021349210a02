"""Building a model with Rockchip's compiler, which runs in an environment of its own."""

from onnxrep.export.rknn.table import Layer, Table
from onnxrep.export.rknn.toolkit import BuildFailed, Built, Toolkit, noise

__all__ = ["BuildFailed", "Built", "Layer", "Table", "Toolkit", "noise"]
