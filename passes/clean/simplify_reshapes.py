from __future__ import annotations

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.graph.symbolic import as_sizes
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule("Reshape", Phase.CLEAN)
def simplify_reshapes(node: Node, new: Draft) -> Tensor | None:
    """Write -1 for the one size of a Reshape that is computed at run time.

        before:  Shape(x) -> Gather -> Concat with 196, 64 -> Reshape
        after:   Reshape to [-1, 196, 64]

    The size stays dynamic, and the Shape no longer keeps `x` from being merged.
    """
    sizes = None if node.inputs[1].is_constant or node.output.kept else as_sizes(node.inputs[1])
    fixed = [size for size in sizes or () if isinstance(size, int)]
    if sizes is None or len(sizes) != len(fixed) + 1 or any(size < 1 for size in fixed):
        return None
    return new.like(node, node.inputs[0], np.array([size if size in fixed else -1 for size in sizes], np.int64))
