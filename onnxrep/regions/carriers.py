"""Layers mix channels. The operators between them carry each channel on its own, and work on any number."""

from __future__ import annotations

from math import prod

from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.graph.window import pad_widths, slice_windows
from onnxrep.ops import traits
from onnxrep.ops.linear import Linear
from onnxrep.ops.resize import Resize

EACH_ELEMENT = traits.ACTIVATIONS | traits.ARITHMETIC | {"Abs", "Neg", "Exp", "Erf", "Sqrt", "Identity", "Cast"}
NORMS = frozenset({"BatchNormalization", "InstanceNormalization"})
REDUCTIONS = frozenset({"ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"})
Axes = dict[Tensor, int]  # where each tensor has its channels


def layer_at(node: Node) -> Linear | None:
    """The node as a layer whose stored weights can be cut."""
    layer = Linear(node, node.input(2)) if node.op in traits.WEIGHTED else None
    if not layer or not layer.has_weights or layer.weight.data is None or (layer.is_dense and not layer.is_plain):
        return None
    axis, (rows, columns, *_) = layer.channel_axis, layer.shape
    if (layer.source.rank or 0) < 2 or layer.source.rank != node.output.rank or node.output.kept:
        return None
    fits = (width(layer.source, axis), width(node.output, axis)) == (columns * layer.groups, rows)
    bias = layer.bias
    has_plain_bias = not bias or (bias.is_constant and (bias.size == 1 or bias.shape in ((rows,), (1, rows))))
    return layer if fits and has_plain_bias else None


def is_depthwise(layer: Linear) -> bool:
    return layer.groups > 1 and layer.shape[1] == 1


def width(tensor: Tensor, axis: int) -> int:
    """0 if it is unknown."""
    return (tensor.shape[axis] or 0) if tensor.shape and axis < len(tensor.shape) else 0


def carried(node: Node, tensor: Tensor, axis: int) -> Axes | None:
    """The node's tensors that share the channels of this one; None unless it carries them."""
    if node.op in EACH_ELEMENT:
        found = _broadcast(node, tensor, axis)
    elif node.op == "Concat":
        found = dict.fromkeys((*node.inputs, node.output), axis)
    elif node.op == "Split":
        found = dict.fromkeys((node.inputs[0], *node.outputs), axis) if _are_settings(node.inputs[1:]) else None
    elif len(node.outputs) == 1 and node.inputs and _are_settings(node.inputs[1:]):
        source = node.inputs[0]
        pairs = ((a, _axis_after(node, a)) for a in range(source.rank or 0) if width(source, a))
        options = ({source: a, node.output: b} for a, b in pairs if b is not None)
        found = next((each for each in options if each.get(tensor) == axis), None)
    else:
        return None
    if found is None or found.get(tensor) != axis:
        return None
    return found if all(width(x, a) and x.dtype in FLOATS and not x.is_constant for x, a in found.items()) else None


def _are_settings(tensors: list[Tensor]) -> bool:
    return all(tensor.is_constant or not tensor.name for tensor in tensors)


def _broadcast(node: Node, tensor: Tensor, axis: int) -> Axes | None:
    """An operand that is the same for all channels, or constant, is none of them."""
    back, operands = axis - (tensor.rank or 0), [x for x in (*node.inputs, node.output) if x.name]
    if any(x.shape is None or (len(x.shape) >= -back and x.shape[back] is None) for x in operands):
        return None
    wide = [x for x in operands if (x.rank or 0) >= -back and width(x, back) == width(node.output, back)]
    return {x: back + (x.rank or 0) for x in wide if not x.is_constant}


def _axis_after(node: Node, axis: int) -> int | None:
    """Where the channels are in the result of an operator with one operand."""
    source, op, rank = node.inputs[0], node.op, node.inputs[0].rank or 0
    if op == "Transpose":
        return list(node.attrs.get("perm") or range(rank)[::-1]).index(axis)
    if op in traits.RESHAPES:
        return _axis_after_reshape(node, axis)
    if op in REDUCTIONS:
        gone = [each % rank for each in node.argument(1, "axes") or range(rank)]
        return None if axis in gone else axis - sum(each < axis and not node.attrs.get("keepdims", 1) for each in gone)
    if op == "Slice":
        cuts = slice_windows(node, rank)
        is_alone = cuts and cuts.count(slice(None)) == rank - 1 and cuts[axis].step == 1
        return axis if cuts and (is_alone or cuts[axis] == slice(None)) else None
    if op == "Pad":
        widths = pad_widths(node, rank)
        return axis if widths and not any(widths[axis]) else None
    if op in traits.RESIZES:
        resize, shape = Resize.of(node), node.output.shape or (None,)
        if resize.sizes:
            keeps = resize.stretches and None not in shape and (source.shape or ())[:2] == shape[:2] and axis == 1
        else:
            keeps = bool(resize.scales) and dict(zip(resize.axes, resize.scales or ())).get(axis, 1) == 1
        return axis if keeps and not resize.crops else None
    if op in NORMS:
        fits = all(x.shape == (width(source, axis),) for x in node.inputs[1:]) and not node.attrs.get("training_mode")
        return 1 if axis == 1 and fits else None
    is_filter = op in traits.POOLS | traits.GLOBAL_POOLS or ((layer := layer_at(node)) and is_depthwise(layer))
    return 1 if axis == 1 and is_filter else None


def _axis_after_reshape(node: Node, axis: int) -> int | None:
    """The channels stay second, where flattening spreads each over several, or they stay last."""
    before, after = node.inputs[0].sizes or (), node.output.sizes or ()
    if len(after) < 2 or (node.op == "Squeeze" and not node.argument(1, "axes")):
        return None
    channels, sample = width(node.inputs[0], axis), [(x.shape or ())[1:] for x in (node.inputs[0], node.output)]
    same_samples = None not in (*sample[0], *sample[1]) and prod(sample[0]) == prod(sample[1])  # type: ignore[arg-type]
    same_batch = before[0] == after[0] or same_samples or (node.op == "Flatten" and node.attrs.get("axis", 1) == 1)
    if axis == 1 and same_batch and width(node.output, 1) % channels == 0 and width(node.output, 1):
        return 1
    if axis == len(before) - 1 and width(node.output, -1) == channels:
        stated = node.argument(1, "shape", ()) if node.op == "Reshape" else ()
        return len(after) - 1 if len(before) == len(after) or 0 not in stated[min(axis, len(after) - 1) :] else None
    return None


def cut_of(node: Node, axis: int) -> list[slice] | None:
    """For a Split or a Slice along the channels, those of each result."""
    rank = node.inputs[0].rank or 1
    if node.op == "Split" and node.attrs.get("axis", 0) % rank == axis:
        widths = [width(x, axis) for x in node.outputs]
        return [slice(sum(widths[:i]), sum(widths[: i + 1])) for i in range(len(widths))]
    cuts = slice_windows(node, rank) if node.op == "Slice" else None
    return [cuts[axis]] if cuts and cuts[axis] != slice(None) else None


def joins_channels(node: Node, axis: int) -> bool:
    return node.op == "Concat" and node.attrs["axis"] % (node.output.rank or 1) == axis
