"""Index maps as affine maps, so that they compose with the layers around them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxrep.algebra import Cost, diagonal, selection
from onnxrep.graph import Tensor
from onnxrep.ops.traits import RESHAPES
from onnxrep.regions.moves.probe import probe
from onnxrep.regions.moves.runs import runs_into
from onnxrep.regions.moves.walks import MOST_WEIGHTS, as_picks
from onnxrep.regions.path import Path, layout


def lift_run(end: Tensor, axis: int) -> Path | None:
    """The shortest run into a tensor that picks channels or moves space to depth."""
    for run in runs_into(end):
        is_move = run.source.rank == end.rank and not all(node.op in RESHAPES for node in run.nodes)
        if is_move and layout(run.source, axis) and (affine := as_picks(run.layout, axis)):
            return Path(run.source, affine, axis, axis, Cost(0, 2 * affine.elements_out, len(run.nodes)), run.nodes)
    return None


def lift_probed(end: Tensor, axis: int) -> Path | None:
    """A tensor as an earlier one with a border around it, or as some of that one's channels."""
    if not (probed := probe(end, axis)) or not (shape := layout(probed[0], axis)):
        return None
    (source, nodes, (chosen, widths, fill)), (channels, axes) = probed, shape
    if chosen == tuple(range(channels)):
        axes = [each._replace(before=before, after=after) for each, (before, after) in zip(axes, widths)]
        affine = replace(diagonal(channels, axes), fill=np.array(fill) if any(fill) else None)
    elif fill or len(chosen) * channels > MOST_WEIGHTS:
        return None
    else:
        affine = selection(channels, axes, chosen)
    return Path(source, affine, axis, axis, Cost(0, 2 * affine.elements_out, len(nodes)), nodes)
