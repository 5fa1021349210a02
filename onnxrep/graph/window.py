"""The sliding window of a convolution or pooling node, and the widths of a Pad or Slice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxrep.algebra import Axis
from onnxrep.errors import Refusal
from onnxrep.graph.evaluate import slices
from onnxrep.graph.ir import Node


def window(node: Node) -> tuple[Axis, ...]:
    """The spatial axes of Conv, MaxPool or AveragePool, with `auto_pad` resolved. `ceil_mode` is left to the caller."""
    shape, attrs = node.inputs[0].shape, node.attrs
    kernel: Any = attrs.get("kernel_shape") or (node.inputs[1].shape or (None,) * 3)[2:]
    if shape is None or None in kernel or len(shape) != len(kernel) + 2:
        raise Refusal("the shape of its input or kernel is unknown")
    rank, mode = len(kernel), attrs.get("auto_pad", "NOTSET")
    pads = (mode in ("NOTSET", "") and attrs.get("pads")) or (0,) * 2 * rank
    steps = [attrs.get(name) or (1,) * rank for name in ("dilations", "strides")]
    if len(pads) != 2 * rank or any(len(values) != rank or min(values) < 1 for values in (kernel, *steps)):
        raise Refusal("its attributes do not fit its input")
    axes = tuple(map(Axis, shape[2:], kernel, *steps, pads[:rank], pads[rank:]))
    if mode.startswith("SAME") and node.op != "Conv" and max(steps[0]) > 1:
        raise Refusal("runtimes disagree on auto_pad in a dilated pool")
    return tuple(_same(axis, mode) for axis in axes) if mode.startswith("SAME") else axes


def window_attributes(axes: Sequence[Axis]) -> dict[str, Any]:
    """Of a Conv with this window."""
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "dilations": [axis.spacing or 1 for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": [axis.before for axis in axes] + [axis.after for axis in axes],
    }


def _same(axis: Axis, mode: str) -> Axis:
    totals = {(-(-n // axis.stride) - 1) * axis.stride + axis.span - n for n in axis.sizes(axis.stride)}
    if min(totals) < -1:
        raise Refusal("auto_pad would crop here, on which runtimes disagree")
    if len({max(total, 0) for total in totals}) > 1:
        raise Refusal("auto_pad with a stride pads differently at different input sizes")
    total = max(*totals, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return axis._replace(before=before, after=total - before)


def transposed_window(node: Node, in_every_runtime: bool = False) -> tuple[Axis, ...]:
    """Of a ConvTranspose. `before` and `after` are what it cuts from its full result; `output_padding` is not cut.

    Before opset 11, the standard and onnxruntime split an odd implied padding differently. This follows onnxruntime,
    unless the window must hold `in_every_runtime`.
    """
    shape, kernel, attrs = node.inputs[0].shape, (node.inputs[1].shape or ())[2:], node.attrs
    if shape is None or None in kernel or len(shape) != len(kernel) + 2:
        raise Refusal("the shape of its input or kernel is unknown")
    rank, mode, stated = len(kernel), attrs.get("auto_pad") or "NOTSET", attrs.get("output_shape")
    pads, extra = (
        (mode == "NOTSET" and attrs.get("pads")) or (0,) * 2 * rank,
        attrs.get("output_padding") or (0,) * rank,
    )
    steps = [attrs.get(name) or (1,) * rank for name in ("dilations", "strides")]
    if len(pads) != 2 * rank or any(len(values) != rank for values in (extra, *steps)) or 0 < len(stated or ()) < rank:
        raise Refusal("its attributes do not fit its input")
    axes = []
    for i, axis in enumerate(map(Axis, shape[2:], kernel, *steps, pads[:rank], pads[rank:])):
        if stated or mode.startswith("SAME"):
            if stated and axis.size is None:
                raise Refusal("it states its output size, and that of its input is dynamic")
            surplus = (axis.size or 0) * axis.stride - stated[i - rank] if stated else 0
            total = axis.span + extra[i] - axis.stride + surplus
            if total < 0 or (in_every_runtime and total % 2 and node.graph.opset < 11):
                raise Refusal("runtimes disagree on the padding that its output size implies")
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            axis = axis._replace(before=before, after=total - before)
        axes.append(axis._replace(after=axis.after - extra[i], transposed=True))
    return tuple(axes)


def axes_of(node: Node) -> tuple[Axis, ...]:
    return transposed_window(node) if node.op == "ConvTranspose" else window(node)


def rounded_up_extent(axis: Axis, size: int) -> int:
    """The extent under `ceil_mode`: a last, partial window counts unless it starts in the padding."""
    extent = axis.extent(size + axis.stride - 1)
    return extent - 1 if (extent - 1) * axis.stride >= size + axis.before else extent


def pad_widths(node: Node, rank: int) -> list[tuple[int, int]] | None:
    """Before and after for each axis of a Pad, or None when they are computed at run time or the rank is unknown."""
    pads, axes = node.argument(1, "pads"), node.argument(3, "axes", range(rank))
    if pads is None or axes is None or not rank:
        return None
    widths = [(0, 0)] * rank
    for i, axis in enumerate(axes):
        widths[axis] = (pads[i], pads[i + len(axes)])
    return widths


def slice_windows(node: Node, rank: int) -> tuple[slice, ...] | None:
    """A Python slice for each axis of a Slice, or None when they are computed at run time or the rank is unknown."""
    parameters = [node.argument(i + 1, name, []) for i, name in enumerate(("starts", "ends", "axes", "steps"))]
    return None if None in parameters or not rank else slices(rank, *parameters)
