from __future__ import annotations

import numpy as np

from onnxrep.graph import Draft, Node, Tensor
from onnxrep.int8.centre_taps import centre_ratio, centre_taps
from onnxrep.regions import weights_of
from onnxrep.rules import Phase, rule

SPLIT_RATIO = 8


@rule("Conv", Phase.LOWER)
def split_centre_taps(node: Node, new: Draft) -> Tensor | None:
    """For INT8, move centre taps that dwarf the other weights into a depthwise convolution.

        before:  x -> Conv 3x3 -> y
        after:   x -> Conv 3x3 -----------+
                 x -> depthwise Conv 1x1 -+-> Add -> y

    `--int8-friendly` runs it, where the largest centre tap is over 8 times the largest other weight. Each part then
    gets its own scale from a quantizer. The bias goes with the taps, since it cancels what they make of their
    channel's mean. A later `fuse` leaves the two apart.
    """
    taps = centre_taps(node)
    if taps is None or not (centre_ratio(node) or 0) > SPLIT_RATIO:
        return None
    x, others = node.inputs[0], weights_of(node.inputs[1]).astype(np.float64)
    centres = others[taps].reshape(-1, *[1] * (others.ndim - 1))
    others[taps] = 0
    kernel = list(centres.shape[2:])
    alone = new.op(
        "Conv", x, centres, node.input(2), name=f"{node.label}/centre", group=len(centres), kernel_shape=kernel
    )
    total = new.op("Add", new.like(node, x, others, None), alone)
    total.kept = True
    return total
