"""The taps that an identity branch leaves in a merged kernel, and the warning when they dwarf the rest."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxrep.errors import Refusal
from onnxrep.graph import Model, Node
from onnxrep.graph.storage import CHUNK_BYTES, NUMPY_TYPES, Extent
from onnxrep.ops.linear import Linear
from onnxrep.regions import weights_of
from onnxrep.report import Block

EXTREME_RATIO = 32  # from here on, one scale for the kernel leaves its other weights under 4 of their 127 steps
UNEVEN_RATIO = 4  # of the largest tap to the lower quartile
Taps = tuple[np.ndarray | int, ...]


def centre_taps(node: Node) -> Taps | None:
    """The index of the weights by which each channel reads itself in place, for a Conv that keeps its input's shape."""
    layer = Linear.of(node)
    if node.op != "Conv" or not layer or not layer.has_weights:
        return None
    try:
        axes = layer.axes
    except Refusal:
        return None
    rows, columns, *_ = layer.shape
    keeps_size = all(
        a.stride == 1 and a.before + a.after == a.span - 1 and not a.before % (a.spacing or 1) for a in axes
    )
    if not keeps_size or not rows or rows != columns * layer.groups:
        return None
    return np.arange(rows), np.arange(rows) % columns, *(axis.before // (axis.spacing or 1) for axis in axes)


def centre_ratio(node: Node) -> float | None:
    """The largest centre tap over the largest other weight. None unless the kernel has both."""
    taps = centre_taps(node)
    if taps is None or (weight := node.inputs[1].value) is None:
        return None
    others = np.abs(weight)
    centre = others[taps].max()
    others[taps] = 0
    largest = others.max()
    return float(centre) / float(largest) if largest > 0 else None


def warn_of_extreme_centres(model: Model, blocks: Iterable[Block]) -> None:
    """Look at the kernels that merging made. `blocks` are the driver's."""
    merged = _merged_tensors(blocks)
    kernels = (node for node in model.graph.nodes if node.op == "Conv" and node.output.name in merged)
    ratios = {node: centre_ratio(node) or 0 for node in kernels if not _is_plainly_mild(node)}
    if extreme := [node for node, ratio in ratios.items() if ratio > EXTREME_RATIO and _has_uneven_taps(node)]:
        worst = max(extreme, key=ratios.__getitem__)
        model.warnings.append(
            f"Merging left extreme centre taps in {len(extreme)} of the kernels, up to {ratios[worst]:,.0f} times the "
            f"other weights in {worst.label!r}. The float model is right, but per-tensor INT8 would round most of "
            "those weights to zero; before quantizing, fuse with --int8-friendly."
        )


def _has_uneven_taps(node: Node) -> bool:
    """Taps that are all alike are a residual with a small layer scale, whose other weights matter little."""
    sizes = np.abs(weights_of(node.inputs[1])[centre_taps(node)])
    return bool(sizes.max() / UNEVEN_RATIO > np.quantile(sizes, 0.25))


def _is_plainly_mild(node: Node) -> bool:
    """Clears a large kernel on disk by its centre taps and its first weights, so that the rest stays unread."""
    data = node.inputs[1].data
    if not isinstance(data, Extent) or data.length <= CHUNK_BYTES or (taps := centre_taps(node)) is None:
        return False
    kind, places = NUMPY_TYPES[data.header.data_type], np.ravel_multi_index(taps, tuple(data.header.dims))
    first = np.abs(data.read(0, CHUNK_BYTES // 4).view(kind))
    first[places[places < len(first)]] = 0
    limit = EXTREME_RATIO * float(first.max())
    return all(abs(data.read(at, kind.itemsize).view(kind).item()) <= limit for at in (places * kind.itemsize).tolist())


def _merged_tensors(blocks: Iterable[Block]) -> set[str]:
    """The outputs of merged convolutions, followed through the folds that remade them."""
    merged: set[str] = set()
    for block in blocks:
        if block.made_by == "merge-branches" or any(old.output in merged for old in block.before):
            merged.update(new.output for new in block.after if new.op == "Conv")
    return merged
