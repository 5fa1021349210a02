"""Detection heads: finding one, and decoding it elsewhere."""

from onnxrep.heads.anchored import Exponential, Squared
from onnxrep.heads.decode import decode
from onnxrep.heads.distribution import Distribution
from onnxrep.heads.find import head_tensors
from onnxrep.heads.head import Head, Level
from onnxrep.heads.header import c_header

__all__ = ["Distribution", "Exponential", "Head", "Level", "Squared", "c_header", "decode", "head_tensors"]
