"""A nearest Resize only repeats pixels, so whatever acts on each pixel alike may happen before it."""

from __future__ import annotations

from math import prod

import numpy as np

from onnxrep.graph import Builder, Node, Tensor

RESIZE_OPS = ("Resize", "Upsample")


def repetition(node: Node | None) -> float | None:
    """Output area over input area, for a nearest Resize of the spatial axes alone; None for any other node."""
    if node is None or node.op not in RESIZE_OPS or node.attrs.get("mode", "nearest") != "nearest":
        return None
    before, after = node.inputs[0].shape, node.output.shape
    if before is None or node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if sizes := _sizes(node):
        if after is None or None in (*before, *after) or before[:2] != after[:2] or not sizes.is_constant:
            return None
        stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        return (node.output.size or 0) / (node.inputs[0].size or 1) if stretches else None
    scales = node.argument(2 if len(node.inputs) > 2 else 1, "scales")
    if not scales or any(scale != 1 for axis, scale in zip(_axes(node), scales) if axis < 2):
        return None
    return prod(scales)


def repeated_like(new: Builder, resize: Node, x: Tensor) -> Tensor:
    """The same Resize of a tensor that may have other channels."""
    if not _sizes(resize):
        return new.like(resize, x)
    shape = (*(x.shape or ())[:2], *(resize.output.shape or ())[2:])
    return new.like(resize, x, *resize.inputs[1:3], np.array([shape[axis] for axis in _axes(resize)], np.int64))


def _sizes(node: Node) -> Tensor | None:
    sizes = node.input(3)
    return sizes if sizes and sizes.size != 0 else None


def _axes(node: Node) -> list[int]:
    rank = node.inputs[0].rank or 1
    return [axis % rank for axis in node.attrs.get("axes", range(rank))]
