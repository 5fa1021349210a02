from __future__ import annotations

import numpy as np

from onnxrep.fit.int8.centre_taps import centre_ratio, centre_taps
from onnxrep.graph import Kept, Node, Tensor
from onnxrep.ops.linear import Linear
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

SPLIT_RATIO = 8
OUTLIER_RATIO = 16


@rule("Conv", Phase.LOWER)
def split_centre_taps(node: Node, new: Draft) -> Tensor | None:
    """For INT8, move centre taps that dwarf the other weights into a depthwise convolution.

        before:  x -> Conv 3x3 -> y
        after:   x -> Conv 3x3 -----------+
                 x -> depthwise Conv 1x1 -+-> Add -> y

    `--int8-friendly` runs it, where the largest centre tap is over 8 times the largest other weight. Each part then
    gets its own scale from a quantizer. If the largest tap is also over 16 times the median tap, the outliers get a
    second depthwise convolution. A later `fuse` leaves the parts apart.
    """
    layer, taps = Linear.of(node), centre_taps(node)
    if not layer or taps is None or not (centre_ratio(node) or 0) > SPLIT_RATIO:
        return None
    x, others, bias = layer.source, layer.kernel().astype(np.float64), layer.bias
    centres, ones = others[taps], [1] * (others.ndim - 2)
    others[taps] = 0
    total = layer.draft(new, others, None)
    for name, chosen in _bands(np.abs(centres)).items():
        # The bias goes with the tap, since it cancels what the tap makes of its channel's mean.
        weights = (centres * chosen).reshape(-1, 1, *ones), layer.shift() * chosen if bias else None
        part = new.op("Conv", x, *weights, name=f"{node.label}/{name}", group=len(centres), kernel_shape=ones)
        total = new.op("Add", total, part)
        total.kept = Kept.INT8
    return total


def _bands(sizes: np.ndarray) -> dict[str, np.ndarray]:
    """Which channels each depthwise convolution takes."""
    largest, median = sizes.max(), np.median(sizes[sizes > 0])
    if largest <= OUTLIER_RATIO * median:
        return {"centre": np.ones(len(sizes), bool)}
    is_outlier = sizes > np.sqrt(largest * median)
    return {"centre": ~is_outlier, "outliers": is_outlier}
