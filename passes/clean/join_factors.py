from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxrep.graph import Node, Tensor
from onnxrep.regions.idioms import ends_an_idiom
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

LARGEST_COPY = 64 << 10  # bytes


@rule("Mul", Phase.CLEAN, late=True)
def join_factors(node: Node, new: Draft) -> Tensor | None:
    """Multiply once by a constant that varies along several axes, such as a detector's anchors.

        before:  x -> Mul by 0.1 -> Mul by anchors -> y
        after:   x -> Mul by 0.1 * anchors -> y

    It needs fp32, and a product that takes the place of the larger constant in the file. One of up to 64 KB may
    have a second reader, as anchors do.
    """
    product, outer = sorted(node.inputs, key=lambda tensor: tensor.is_constant)
    first = product.private_producer
    if not outer.is_constant or not first or first.op != "Mul" or node.output.dtype != TensorProto.FLOAT:
        return None
    x, inner = sorted(first.inputs, key=lambda tensor: tensor.is_constant)
    if not inner.is_constant or x.is_constant or node.output.kept or ends_an_idiom(first):
        return None
    small, large = sorted((inner, outer), key=lambda tensor: tensor.size or 0)
    if small.size != 1 or sum(n != 1 for n in large.shape or ()) < 2 or large.data is None:
        return None
    if not large.sole_user and ((large.nbytes or 0) > LARGEST_COPY or len(large.users) > 2):
        return None
    if small.value is None or (values := large.value) is None:
        return None
    exact = values.astype(np.float64) * small.value
    sizes, limits = np.abs(exact[exact != 0]), np.finfo(np.float32)
    return new.op("Mul", x, exact) if ((sizes >= limits.tiny) & (sizes <= limits.max)).all() else None
