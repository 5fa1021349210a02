"""A piece of the graph together with the one map that it computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxrep.algebra import Affine, Axis, Cost, compose, diagonal
from onnxrep.graph import Node, Tensor
from onnxrep.graph.storage import NUMPY_TYPES


class Path(NamedTuple):
    """`nodes` compute `affine` of `source` at `cost`. The two axes say where the channels are at either end."""

    source: Tensor
    affine: Affine
    axis_in: int
    axis_out: int
    cost: Cost
    nodes: Sequence[Node]


def layout(tensor: Tensor, axis: int) -> tuple[int, list[Axis]] | None:
    """A tensor's channel count and a pointwise window for each spatial axis, if it has such a shape."""
    shape = tensor.shape
    if shape is None or not 0 < axis < len(shape) or 0 in shape or (channels := shape[axis]) is None:
        return None
    return channels, [Axis(size) for i, size in enumerate(shape) if i not in (0, axis)]


def identity(tensor: Tensor, axis: int) -> Path | None:
    found = layout(tensor, axis)
    return found and Path(tensor, diagonal(*found), axis, axis, Cost(), ())


def epsilon(tensor: Tensor) -> float:
    return float(np.finfo(NUMPY_TYPES[tensor.dtype]).eps)


def in_series(steps: Sequence[Path]) -> Path:
    """The steps one after the other, composed from the front so that a border meets the whole bias before it."""
    first = steps[0]
    affine, cost = first.affine, first.cost
    for step in steps[1:]:
        cost += step.cost.over(affine.shrink)
        affine = compose(affine, step.affine, epsilon(first.source))
    nodes = [node for step in steps for node in step.nodes]
    return Path(first.source, affine, first.axis_in, steps[-1].axis_out, cost, nodes)
