"""What a run of Reshapes and Transposes does as a whole, which is how a compiler judges it."""

from __future__ import annotations

from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.ops.traits import MOVING, RESHAPES
from onnxrep.targets.sizes import chain_into, replay

REARRANGING = RESHAPES | {"Transpose"}
_REBUILT = MOVING - {"Concat", "Pad"} | {"MatMul", "Softmax", "InstanceNormalization"}
_MOST_ELEMENTS = 1 << 24


class Patches(NamedTuple):
    """An image [N, C, H, W] as tokens [N * side * side, H * W / side / side, C]: a batch for each place in a patch."""

    source: Tensor
    image: tuple[int, ...]
    side: int
    unfolds: bool  # from the image to the tokens


def is_between_images(node: Node) -> bool:
    """Whether it is a lone Reshape of 4-D to 4-D. One in a longer run, or in attention, is rebuilt by the compiler."""
    neighbours = filter(None, (node.inputs[0].producer, *node.output.users))
    return node.inputs[0].rank == node.output.rank == 4 and not any(each.op in _REBUILT for each in neighbours)


def patches_ending_in(node: Node) -> Patches | None:
    if node.output.rank not in (3, 4) or not 0 < (node.output.size or 0) <= _MOST_ELEMENTS:
        return None
    chain = chain_into(node, REARRANGING)
    for start in range(len(chain) - 1):
        source, unfolds = chain[start].inputs[0], node.output.rank == 3
        image, tokens = (_fixed(x) for x in ((source, node.output) if unfolds else (node.output, source)))
        if len(image) != 4 or len(tokens) != 3 or tokens[2] != image[1]:
            continue
        (batch, channels, rows, columns), side = image, isqrt(tokens[0] // image[0])
        if side < 2 or batch * side * side != tokens[0] or rows % side or columns % side:
            continue
        pixels = np.arange(prod(image), dtype=np.int32).reshape(image)
        cut = pixels.reshape(batch, channels, rows // side, side, columns // side, side)
        unfolded = cut.transpose(0, 3, 5, 2, 4, 1).reshape(tokens)
        given, wanted = (pixels, unfolded) if unfolds else (unfolded, pixels)
        if np.array_equal(replay(chain[start:], given, {}), wanted):
            return Patches(source, image, side, unfolds)
    return None


def _fixed(x: Tensor) -> tuple[int, ...]:
    return tuple(size or 0 for size in x.shape or ()) if x.size else ()
