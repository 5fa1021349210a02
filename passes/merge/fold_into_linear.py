from __future__ import annotations

from math import prod

import numpy as np

from onnxrep.algebra import compose, diagonal
from onnxrep.graph import Node, Tensor
from onnxrep.regions import foldable, per_channel, plan
from onnxrep.regions.lift import lift
from onnxrep.regions.path import epsilon
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import rule


@rule(("Gemm", "MatMul"))
def fold_into_linear(node: Node, new: Draft) -> Tensor | None:
    """Fold a norm, a scale or a shift into the Linear layer that reads it after flattening.

        before:  x -> BatchNormalization -> Flatten -> Gemm -> y
        after:   x -> Flatten -> Gemm -> y

    A GlobalAveragePool may lie between too. Face-recognition networks and pre-activation ResNets end like this.
    """
    flat = node.inputs[0]
    if flat.rank != 2 or not (flatten := flat.private_producer) or not _keeps_samples_apart(flatten):
        return None
    between, before = [flatten], flatten.inputs[0].private_producer
    if before and before.op == "GlobalAveragePool":
        between, before = [before, flatten], before.inputs[0].private_producer
    form = before and foldable(before)
    linear = lift(node, 1) if form else None
    channels = (flatten.inputs[0].shape or ())[1]
    if not form or not linear or not channels:
        return None
    scale, shift = (per_channel(values, 1, channels) for values in (form.scale, form.shift))
    if scale is None or shift is None or linear.affine.channels_in % channels:
        return None
    features, x = linear.affine.channels_in, form.source
    norm = diagonal(features, (), *(np.repeat(values, features // channels) for values in (scale, shift)))
    for step in between:
        x = new.like(step, x)
    emission = plan(linear._replace(source=x, affine=compose(norm, linear.affine, epsilon(x))))
    return emission.build(new) if emission else None


def _keeps_samples_apart(node: Node) -> bool:
    """Whether each row of its result is one sample, channel after channel."""
    shape = node.inputs[0].shape if node.op in ("Flatten", "Reshape") else None
    if shape is None or len(shape) < 3:
        return False
    if node.op == "Flatten":
        return node.attrs.get("axis", 1) % len(shape) == 1
    return None not in shape[1:] and prod(n or 0 for n in shape[1:]) == (node.output.shape or (0,))[-1]
