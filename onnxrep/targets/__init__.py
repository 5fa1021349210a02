"""What a chip accepts, as data."""

from onnxrep.targets.legality import illegal_nodes
from onnxrep.targets.read import load_target
from onnxrep.targets.target import Target

__all__ = ["Target", "illegal_nodes", "load_target"]
