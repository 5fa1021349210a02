"""Windows as Caffe sees them."""

from __future__ import annotations

from onnxrep.algebra import Axis
from onnxrep.errors import Refusal
from onnxrep.graph import Node
from onnxrep.graph.window import rounded_up_extent, window


def axes_of(node: Node) -> tuple[Axis, ...]:
    return transposed_window(node) if node.op == "ConvTranspose" else window(node)


def transposed_window(node: Node) -> tuple[Axis, ...]:
    """For a ConvTranspose, `before` and `after` are what it cuts from its full result. Less than zero extends it."""
    shape, weight, attrs = node.inputs[0].shape, node.inputs[1].shape, node.attrs
    if shape is None or weight is None or None in weight or len(shape) != len(weight):
        raise Refusal("the shape of its input or kernel is unknown")
    rank, mode = len(shape) - 2, attrs.get("auto_pad", "NOTSET")
    pads = (mode in ("NOTSET", "") and attrs.get("pads")) or (0,) * 2 * rank
    steps = [attrs.get(name) or (1,) * rank for name in ("dilations", "strides")]
    axes = map(Axis, shape[2:], weight[2:], *steps, pads[:rank], pads[rank:])
    extras, extents = attrs.get("output_padding") or (0,) * rank, attrs.get("output_shape") or (None,) * rank
    found = []
    for axis, extra, extent in zip(axes, extras, extents[-rank:]):
        if extent or mode.startswith("SAME"):
            if extent and axis.size is None:
                raise Refusal("its padding depends on a dynamic size")
            total = axis.span + extra - axis.stride + (axis.stride * (axis.size or 0) - extent if extent else 0)
            if total < 0:
                raise Refusal("its output is larger than its kernel fills, on which runtimes disagree")
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            axis = axis._replace(before=before, after=total - before)
        found.append(axis._replace(after=axis.after - extra))
    return tuple(found)


def pooled_extent(node: Node, axis: Axis, size: int) -> int:
    return rounded_up_extent(axis, size) if node.attrs.get("ceil_mode") else axis.extent(size)


def caffe_extent(axis: Axis, size: int) -> int:
    """Caffe pads both ends alike and rounds up. Only with padding does it drop a window that starts past the input."""
    axis = axis._replace(after=axis.before)
    return rounded_up_extent(axis, size) if axis.before else axis.extent(size + axis.stride - 1)


def overhang(node: Node, axis: Axis, size: int) -> int:
    """How far a pool's last window reaches past the input; below zero if it stops short."""
    return (pooled_extent(node, axis, size) - 1) * axis.stride + axis.span - axis.before - size
