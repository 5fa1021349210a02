"""Affine maps and their laws. This layer knows numpy and nothing of ONNX."""

from onnxrep.algebra.affine import Affine, diagonal, selection
from onnxrep.algebra.axis import Axis, NotExact, ReadsPastEdge
from onnxrep.algebra.cost import Cost, CostModel
from onnxrep.algebra.laws import add, compose, stack, with_most_groups

__all__ = [
    "Affine",
    "Axis",
    "Cost",
    "CostModel",
    "NotExact",
    "ReadsPastEdge",
    "add",
    "compose",
    "diagonal",
    "selection",
    "stack",
    "with_most_groups",
]
