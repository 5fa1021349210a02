"""The taps that an identity branch leaves in a merged kernel, and the warning when they dwarf the rest."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxrep.errors import Refusal
from onnxrep.graph import FLOATS, Model, Node
from onnxrep.graph.window import window
from onnxrep.report import Block

EXTREME_RATIO = 32  # from here on, one scale for the kernel leaves its other weights under 4 of their 127 steps
Taps = tuple[np.ndarray | int, ...]


def centre_taps(node: Node) -> Taps | None:
    """The index of the weights by which each channel reads itself in place, for a Conv that keeps its input's shape."""
    if node.op != "Conv" or not node.inputs[1].is_constant or node.inputs[1].dtype not in FLOATS:
        return None
    try:
        axes = window(node)
    except Refusal:
        return None
    rows, columns, *_ = (size or 0 for size in node.inputs[1].shape or (0, 0))
    keeps_size = all(
        a.stride == 1 and a.before + a.after == a.span - 1 and not a.before % (a.spacing or 1) for a in axes
    )
    if not keeps_size or not rows or rows != columns * node.attrs.get("group", 1):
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
    ratios = {node: centre_ratio(node) or 0 for node in model.graph.nodes if node.output.name in merged}
    if extreme := [node for node, ratio in ratios.items() if ratio > EXTREME_RATIO]:
        worst = max(extreme, key=ratios.__getitem__)
        model.warnings.append(
            f"Merging left extreme centre taps in {len(extreme)} of the kernels, up to {ratios[worst]:,.0f} times the "
            f"other weights in {worst.label!r}. The float model is right, but per-tensor INT8 would round most of "
            "those weights to zero; before quantizing, fuse with --int8-friendly."
        )


def _merged_tensors(blocks: Iterable[Block]) -> set[str]:
    """The outputs of merged convolutions, followed through the folds that remade them."""
    merged: set[str] = set()
    for block in blocks:
        if block.made_by == "merge-branches" or any(old.output in merged for old in block.before):
            merged.update(new.output for new in block.after if new.op == "Conv")
    return merged
