from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from onnxrep.algebra import Affine, Axis
from onnxrep.graph import Node, Tensor
from onnxrep.graph.window import window, window_attributes
from onnxrep.regions import weights_of
from onnxrep.regions.infinite import may_be_infinite
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering

Factors = Sequence[tuple[Axis, Axis]]  # for each axis, the window that gathers taps and the one that is left


@lowering(["Conv"], legalizes=(), sinks=True)
def factor_kernels(node: Node, new: Draft) -> Tensor | None:
    """Move taps of a large kernel into the channels, where the target would pad those anyway.

        before:  x of 3 channels -> Conv 6x6, stride 2 -> y
        after:   x -> Conv 2x2, stride 2, of ones and zeros -> Conv 3x3 of 12 channels -> y

        before:  x of 3 channels -> Conv 5x5 -> y
        after:   x -> Conv 5x1 of ones and zeros -> Conv 1x5 of 15 channels -> y

    These are the kernels that `compose-chains` makes of a Focus, or of two layers, when it knows no target. The target
    must state `pads_each_tap`, since other compilers pack such taps themselves, and its prices decide.
    """
    x, weight, prices = node.inputs[0], node.inputs[1], new.context.cost
    if weight.data is None or weight.rank != 4 or node.attrs.get("group", 1) != 1 or x.is_constant:
        return None
    rows, channels, *kernel = (size or 0 for size in weight.shape or ())
    if not (prices.pads_each_tap and prices.is_thin(channels)) or min(kernel) <= 3 or may_be_infinite(x):
        return None
    axes = window(node)

    def kernel_of(factors: Factors) -> np.ndarray:
        cells = [size for first, rest in factors for size in (rest.kernel, first.kernel)]
        taps = weights_of(weight).reshape(rows, channels, *cells).transpose(0, 1, 3, 5, 2, 4)
        return taps.reshape(rows, -1, *cells[::2])

    whole = Affine(channels, rows, 1, axes, lambda: weights_of(weight))
    for factors in _factorings(axes):
        firsts, rests = zip(*factors)
        depth = channels * prod(axis.kernel for axis in firsts)
        gather = replace(whole, channels_out=depth, axes=firsts)  # for its cost, which reads no weights
        rest = replace(whole, channels_in=depth, axes=rests)
        if prices.pays(gather.cost + rest.cost.over(gather.shrink), whole.cost):
            y = _conv(new, x, np.eye(depth).reshape(depth, channels, *gather.kernel), None, firsts)
            return _conv(new, y, kernel_of(factors), node.input(2), rests, node.name)
    return None


def _factorings(axes: Sequence[Axis]) -> Iterator[Factors]:
    if any(axis.dilation != 1 for axis in axes):
        return
    if all(axis.stride == 1 for axis in axes):
        down, across = axes
        yield [(down, Axis(down.size and down.extent(down.size))), (Axis(across.size), across)]
    elif all(map(_is_in_cells, axes)):
        yield [_by_stride(axis) for axis in axes]


def _is_in_cells(axis: Axis) -> bool:
    """Of a stride each. At any other size, the pixels of the last cell would be lost."""
    return bool(axis.size) and not any(n % axis.stride for n in (axis.size or 0, axis.kernel, axis.before, axis.after))


def _by_stride(axis: Axis) -> tuple[Axis, Axis]:
    size, kernel, before, after = (n // axis.stride for n in (axis.size or 0, axis.kernel, axis.before, axis.after))
    return Axis(axis.size, axis.stride, 1, axis.stride), Axis(size, kernel, 1, 1, before, after)


def _conv(
    new: Draft, x: Tensor, weight: np.ndarray, bias: Tensor | None, axes: Sequence[Axis], name: str = ""
) -> Tensor:
    return new.op("Conv", x, weight.astype(np.float64), bias, name=name, **window_attributes(axes))
