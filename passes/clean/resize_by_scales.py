from __future__ import annotations

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.graph.size import Dim, exact_quotient
from onnxrep.ops.resize import Resize
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule("Resize", Phase.CLEAN)
def resize_by_scales(node: Node, new: Draft) -> Tensor | None:
    """Give a Resize constant scales in the place of sizes that are computed at run time.

        before:  Shape(x) -> Slice -> Concat with 18, 22 -> Resize
        after:   Resize by [1, 1, 2, 2]

    Each scale must be the same at every input size, and exact in fp32.
    """
    resize, before, after = Resize.of(node), node.inputs[0].sizes, node.output.sizes
    if not resize.sizes or resize.sizes.is_constant or not before or not after or resize.crops or not resize.stretches:
        return None
    scales = [_scale(before[axis], after[axis]) for axis in resize.axes]
    if None in scales or node.output.kept:
        return None
    return new.op("Resize", node.inputs[0], node.input(1), np.array(scales, np.float32), name=node.name, **node.attrs)


def _scale(before: Dim, after: Dim) -> float | None:
    """A whole number of 64ths, whose product with a side is not rounded."""
    times = exact_quotient(after * 64, before) if before != 0 else None
    return times / 64 if isinstance(times, int) and 0 < times <= 4096 else None
