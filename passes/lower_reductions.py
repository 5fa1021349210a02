from __future__ import annotations

from math import prod

import numpy as np

from onnxrep.algebra import Affine
from onnxrep.errors import Refusal
from onnxrep.graph import Draft, Node, Tensor
from onnxrep.regions.path import layout
from onnxrep.targets import Target
from onnxrep.targets.build import DYNAMIC, layer_of, reshaped, scaled
from onnxrep.targets.rule import lowering
from onnxrep.targets.sizes import RESHAPE_OPS, shapes_around

_POOLS = {"ReduceMean": "AveragePool", "ReduceSum": "AveragePool", "ReduceMax": "MaxPool"}


@lowering(_POOLS, looks_back=True)
def lower_reductions(node: Node, new: Draft, target: Target) -> Tensor | None:
    """Turn ReduceMean, ReduceSum and ReduceMax into pools.

        before:  x -> ReduceMean over height and width -> y
        after:   x -> GlobalAveragePool -> Flatten, unless it keeps its axes -> y

    Also over one of the two, over each in turn, or over both flattened into one. A mean or sum over the channels
    becomes a 1x1 Conv, and their maximum a series of Splits in half and Maxes.
    """
    if not target.objections(node):
        return None
    x, axes = node.inputs[0], _axes(node)
    is_global = axes == list(range(2, x.rank or 0))
    while is_global and x.rank != 4 and x.producer and _only_joins_pixels(x.producer, node.op):
        x = x.producer.inputs[0]
    shape = x.shape or ()
    axes = list(range(2, len(shape))) if is_global else axes
    count = prod(shape[axis] or 0 for axis in axes)
    if not axes or 0 in axes or (1 in axes and len(axes) > 1):
        raise Refusal("no pool or convolution reduces these axes")
    if not count and (node.op == "ReduceSum" or not is_global):
        raise Refusal(DYNAMIC)
    if axes == [1] and node.op == "ReduceMax":
        y = _largest_channel(new, x, count)
    elif axes == [1] and (found := layout(x, 1)):
        weight = np.full((1, count, *[1] * len(found[1])), 1 / count)
        y = layer_of(new, x, Affine(count, 1, 1, tuple(found[1]), weight.copy))
    elif is_global:
        y = new.op(f"Global{_POOLS[node.op]}", x)
    else:
        y = new.op(_POOLS[node.op], x, kernel_shape=[shape[i] if i in axes else 1 for i in range(2, len(shape))])
    y = scaled(new, y, count) if node.op == "ReduceSum" else y
    return y if y.rank == node.output.rank else reshaped(new, y, (node.output.shape or ())[1:], target)


def _largest_channel(new: Draft, x: Tensor, channels: int) -> Tensor:
    left_over = []
    while channels > 1:
        channels, odd = divmod(channels, 2)
        first, second, *last = new.split(x, [channels, channels] + [1] * odd)
        x = new.op("Max", first, second)
        left_over += last
    return new.op("Max", x, *left_over) if left_over else x


def _axes(node: Node) -> list[int]:
    return sorted(axis % (node.inputs[0].rank or 1) for axis in node.argument(1, "axes") or ())


def _only_joins_pixels(node: Node, reduction: str) -> bool:
    if node.op in RESHAPE_OPS:
        before, after = shapes_around([node])
        return len(before) > 2 and before[:2] == after[:2]
    return node.op == reduction and min(_axes(node), default=0) >= 2
