"""Detection heads: finding one, and decoding it elsewhere."""

from onnxrep.heads.anchored import Exponential, Squared
from onnxrep.heads.decode import candidates, decode
from onnxrep.heads.distribution import Distribution
from onnxrep.heads.find import head_tensors
from onnxrep.heads.head import Head, Level
from onnxrep.heads.header import c_header
from onnxrep.heads.offset import Offset

__all__ = [
    "Distribution",
    "Exponential",
    "Head",
    "Level",
    "Offset",
    "Squared",
    "c_header",
    "candidates",
    "decode",
    "head_tensors",
]
