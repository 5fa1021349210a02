"""Output shapes of the common operators, which ONNX's own inference gives slowly or not at all."""

from __future__ import annotations

from collections.abc import Callable
from math import isnan, prod

import numpy as np
from onnx import TensorProto

from onnxrep.errors import Refusal
from onnxrep.graph.evaluate import clamped
from onnxrep.graph.ir import Node, Shape, Tensor
from onnxrep.graph.window import pad_widths, rounded_up_extent, slice_windows, window

# A rule returns None to leave the node to ONNX's inference.
Rule = Callable[[Node, Shape], Shape | None]
MOST_AXES = 64


def broadcast(*shapes: Shape | None) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if shape != result:
            a, b = (1,) * (len(shape) - len(result)) + result, (1,) * (len(result) - len(shape)) + shape
            if any(m not in (1, None, n) and n not in (1, None) for m, n in zip(a, b)):
                raise ValueError("the shapes do not broadcast")
            result = tuple(n if m == 1 or (m is None and n != 1) else m for m, n in zip(a, b))
    return result


def as_shape(tensor: Tensor) -> Shape | None:
    """What is known of a tensor that holds a shape."""
    if tensor.shape is None or len(tensor.shape) != 1 or tensor.shape[0] is None or tensor.shape[0] > MOST_AXES:
        return None
    if (value := tensor.value) is not None:
        return tuple(value.tolist())
    if tensor.dims is not None:
        return tuple(None if isnan(n) else int(n) for n in tensor.dims.tolist())
    return (None,) * tensor.shape[0]


def _windowed(node: Node, shape: Shape) -> Shape | None:
    channels = (node.inputs[1].shape or (None,))[0] if node.op == "Conv" else shape[1]
    try:
        axes = window(node)
    except Refusal:
        return (shape[0], channels, *[None] * (len(shape) - 2))
    rounds_up = node.attrs.get("ceil_mode")
    extents = [a.size and (rounded_up_extent(a, a.size) if rounds_up else a.extent(a.size)) for a in axes]
    return (shape[0], channels, *extents)


def _transposed(node: Node, shape: Shape) -> Shape | None:
    """Under auto_pad, onnxruntime and the standard differ once output_padding or a stride past the kernel comes in."""
    attrs, weight = node.attrs, node.inputs[1].shape or (None, None)
    overlaps = all(size and size >= stride for size, stride in zip(weight[2:], attrs.get("strides", ())))
    if not attrs.get("auto_pad", "").startswith("SAME") or (overlaps and not any(attrs.get("output_padding", ()))):
        return None
    return (shape[0], weight[1] and weight[1] * attrs.get("group", 1), *[None] * (len(shape) - 2))


def _resize(node: Node, shape: Shape) -> Shape | None:
    """A side times a scale, such as 20 times 0.7, may round down to another size in float32 than in float64."""
    scales = node.argument(1 if node.op == "Upsample" or node.graph.opset < 11 else 2, "scales")
    if not scales or all(float(scale).is_integer() for scale in scales):
        return None
    result = list(shape)
    is_cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    for axis, scale in zip(node.attrs.get("axes", range(len(shape))), scales, strict=True):
        sizes = {int(kind(n) * kind(scale)) for kind in (np.float32, np.float64) if (n := shape[axis])}
        result[axis] = sizes.pop() if len(sizes) == 1 and not is_cropped else None
    return tuple(result)


def _reshape(node: Node, shape: Shape) -> Shape | None:
    target = as_shape(node.inputs[1])
    if target is None:
        return None
    copied = set() if node.attrs.get("allowzero") else {i for i, n in enumerate(target) if n == 0}
    have = [n for i, n in enumerate(shape) if i not in copied]
    want = [n for i, n in enumerate(target) if i not in copied and n != -1]
    rest = None if None in have or None in want else prod(have) // prod(want)  # type: ignore[arg-type]
    return tuple(shape[i] if i in copied else rest if n == -1 else n for i, n in enumerate(target))


def _concat(node: Node, shape: Shape) -> Shape | None:
    shapes = [tensor.shape for tensor in node.inputs if tensor.shape is not None]
    if len(shapes) < len(node.inputs):
        return None
    columns, axis = list(zip(*shapes, strict=True)), node.attrs["axis"]
    result = [next((n for n in column if n is not None), None) for column in columns]
    result[axis] = None if None in columns[axis] else sum(columns[axis])
    return tuple(result)


def _slice(node: Node, shape: Shape) -> Shape | None:
    windows = slice_windows(node, len(shape))
    if windows is not None:
        return tuple(n and len(range(n)[clamped(w, n)]) for w, n in zip(windows, shape))
    axes = node.argument(3, "axes")
    cut = range(len(shape)) if axes is None else [axis % len(shape) for axis in axes]
    return tuple(None if i in cut else n for i, n in enumerate(shape))


def _pad(node: Node, shape: Shape) -> Shape | None:
    widths = pad_widths(node, len(shape))
    return widths and tuple(None if n is None else n + sum(w) for n, w in zip(shape, widths)) or None


def _unsqueeze(node: Node, shape: Shape) -> Shape | None:
    axes = node.argument(1, "axes")
    if not isinstance(axes, list | tuple):
        return None
    result = list(shape)
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        result.insert(axis, 1)
    return tuple(result)


def _range(node: Node, shape: Shape) -> Shape | None:
    values = [tensor.value for tensor in node.inputs]
    if node.inputs[0].dtype not in (TensorProto.INT64, TensorProto.INT32):
        return None
    known = [value.item() for value in values if value is not None]
    return (len(range(*known)) if len(known) == 3 else None,)


def _same(node: Node, shape: Shape) -> Shape:
    return shape


def _elementwise(node: Node, shape: Shape) -> Shape | None:
    return broadcast(*(tensor.shape for tensor in node.inputs))


# These give one output, of their first input's type, and a MaxPool its indices too.
SHAPE_RULES: dict[str, Rule] = {
    **dict.fromkeys(("BatchNormalization", "Relu", "Sigmoid", "Identity", "ScatterND", "Clip", "PRelu"), _same),
    **dict.fromkeys(("LeakyRelu", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Sqrt", "Neg", "Softmax"), _same),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Sum"), _elementwise),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool", "LpPool"), _windowed),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Concat": _concat,
    "ConvTranspose": _transposed,
    "Expand": lambda node, shape: broadcast(shape, as_shape(node.inputs[1])),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Unsqueeze": _unsqueeze,
}
