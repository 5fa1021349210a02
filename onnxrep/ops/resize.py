"""`Resize.of(node)` reads a Resize or an Upsample."""

from onnxrep.graph.resize import Resize

__all__ = ["Resize"]
