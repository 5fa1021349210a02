"""A nearest Resize only repeats pixels, so whatever acts on each pixel alike may happen before it."""

from __future__ import annotations

from math import prod

import numpy as np

from onnxrep.graph import Builder, Node, Tensor
from onnxrep.ops.resize import Resize
from onnxrep.ops.traits import RESIZES


def repetition(node: Node | None) -> float | None:
    """Output area over input area, for a nearest Resize of the spatial axes alone; None for any other node."""
    if node is None or node.op not in RESIZES:
        return None
    resize, before, after = Resize.of(node), node.inputs[0].shape, node.output.shape
    if before is None or resize.mode != "nearest" or resize.crops:
        return None
    if resize.sizes:
        if after is None or None in (*before, *after) or before[:2] != after[:2] or not resize.sizes.is_constant:
            return None
        return (node.output.size or 0) / (node.inputs[0].size or 1) if resize.stretches else None
    if not resize.scales or any(scale != 1 for axis, scale in zip(resize.axes, resize.scales) if axis < 2):
        return None
    return prod(resize.scales)


def repeated_like(new: Builder, resize: Node, x: Tensor) -> Tensor:
    """The same Resize of a tensor that may have other channels."""
    if not (view := Resize.of(resize)).sizes:
        return new.like(resize, x)
    shape = (*(x.shape or ())[:2], *(resize.output.shape or ())[2:])
    return new.like(resize, x, *resize.inputs[1:3], np.array([shape[axis] for axis in view.axes], np.int64))
