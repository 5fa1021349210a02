from __future__ import annotations

from math import prod

import numpy as np

from onnxrep.algebra import Axis
from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.graph.size import Size, size_at
from onnxrep.ops.traits import RESHAPES
from onnxrep.rewrite.build import convolution, repeated, zeros
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering
from onnxrep.targets.sizes import chain_into, known_sizes, replay, sample_names

_MOVES = ("Transpose", "Expand", "Tile")
_TRIED_SIZES = ((2, 1, 24, 48), (3, 1, 72, 24))
_MOST_ELEMENTS = 1 << 26


@lowering(["Reshape", "DepthToSpace"], mends=(), looks_back=True)
def lower_shuffles(node: Node, new: Draft) -> Tensor | None:
    """Turn a channel shuffle or a pixel shuffle into a convolution whose weights are ones and zeros.

        before:  x -> Reshape to 5-D -> Transpose -> Reshape -> y
        after:   x -> Conv 1x1 -> y

        before:  x -> DepthToSpace by 2 -> y
        after:   x -> ConvTranspose 2x2, stride 2 -> y

    A chain of reshapes, Transpose, Expand and Tile is judged by where it sends each element, so it may also move space
    to depth, move depth to space, or repeat pixels.
    """
    if node.op == "DepthToSpace":
        return _depth_to_space(node, new) if new.context.target.objections(node) else None
    chain = chain_into(node, (*RESHAPES, *_MOVES))
    for nodes in (chain[start:] for start in range(len(chain))):
        x = nodes[0].inputs[0]
        is_illegal = any(each.op in _MOVES for each in nodes) and any(map(new.context.target.objections, nodes))
        if not is_illegal or x.shape is None or len(x.shape) != 4 or not x.shape[1] or node.output.rank != 4:
            continue
        try:
            found = [_pattern(nodes, sample_names(x, sizes)) for sizes in _TRIED_SIZES[: 1 if x.size else None]]
        except Refusal:
            continue
        if (first := found[0]) and all(f and f[0] == first[0] and np.array_equal(f[1], first[1]) for f in found):
            return _transposed(new, x, first[1]) if first[0] is None else _strided(new, x, first[0], first[1])
    return None


def _pattern(nodes: list[Node], names: dict[Size, int]) -> tuple[tuple[int, int] | None, np.ndarray] | None:
    """A block's size and each output channel's place in it; or None and the source channel of each pixel of a block."""
    shape = tuple(size_at(size, names) or 0 for size in known_sizes(nodes[0].inputs[0]))
    if min(shape) < 1 or max(prod(shape), *(node.output.size or 0 for node in nodes)) > _MOST_ELEMENTS:
        return None
    x = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    y, (batch, _, height, width) = replay(nodes, x, names), shape
    if y.ndim != 4 or len(y) != batch:
        return None
    if not height % y.shape[2] and not width % y.shape[3]:
        rows, columns = height // y.shape[2], width // y.shape[3]
        place = np.array(np.unravel_index(y[0, :, 0, 0], shape)[1:])
        corners = x[:, :1, ::rows, ::columns]
        fits = (place[1] < rows).all() and (place[2] < columns).all() and (y == corners + y[:1, :, :1, :1]).all()
        return ((rows, columns), place) if fits else None
    if not y.shape[2] % height and not y.shape[3] % width:
        rows, columns = y.shape[2] // height, y.shape[3] // width
        sources = y[0, :, :rows, :columns] // (height * width) % shape[1]
        return (None, sources) if (y == x[:, sources].transpose(0, 1, 4, 2, 5, 3).reshape(y.shape)).all() else None
    return None


def _channels(x: Tensor) -> int:
    if not isinstance(channels := known_sizes(x)[1], int):
        raise Refusal("its number of channels is dynamic")
    return channels


def _depth_to_space(node: Node, new: Draft) -> Tensor:
    block, channels = node.attrs["blocksize"], np.arange(_channels(node.inputs[0]))
    is_crd = node.attrs.get("mode", "DCR") == "CRD"
    sources = channels.reshape(-1, block, block) if is_crd else channels.reshape(block, block, -1).transpose(2, 0, 1)
    return _transposed(new, node.inputs[0], sources)


def _strided(new: Draft, x: Tensor, block: tuple[int, int], place: np.ndarray) -> Tensor:
    weight = zeros(place.shape[1], _channels(x), *block)
    weight[(np.arange(len(weight)), *place)] = 1
    return convolution(new, x, weight, None, [Axis(None, size, stride=size) for size in block])


def _transposed(new: Draft, x: Tensor, sources: np.ndarray) -> Tensor:
    channels, block = _channels(x), sources.shape[1:]
    if len(sources) == channels and (np.arange(channels) == sources.T).all():
        return repeated(new, x, block)
    weight = zeros(channels, *sources.shape)
    weight[(sources, *np.indices(sources.shape))] = 1
    return convolution(new, x, weight, None, [Axis(None, size, stride=size) for size in block], op="ConvTranspose")
