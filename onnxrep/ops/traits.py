"""Sets of operators by what they have in common, such as `ELEMENTWISE` and `MOVING`."""

from onnxrep.graph.traits import *  # noqa: F403
