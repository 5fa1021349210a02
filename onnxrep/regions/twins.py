"""Recognising tensors that are equal because they are computed alike, as when each branch casts the source anew."""

from __future__ import annotations

from collections.abc import Hashable

from onnxrep.graph import Node, Tensor
from onnxrep.ops.traits import RESHAPES

_REPEATED_OPS = RESHAPES | {"Cast", "Pad", "Relu", "Transpose"}
_DEEPEST, _LARGEST_SETTING = 2, 16


def recipe(node: Node) -> Hashable:
    """All that decides a node's result, besides its first input."""
    return node.op, repr(sorted(node.attrs.items())), *map(_setting, node.inputs[1:])


def _setting(tensor: Tensor) -> Hashable:
    value = tensor.value if (tensor.size or 0) <= _LARGEST_SETTING else None
    return tensor if value is None else (value.dtype, value.shape, value.tobytes())


def fingerprint(tensor: Tensor, depth: int = 0) -> Hashable:
    """Tensors with equal fingerprints have equal values."""
    node = tensor.producer
    if node is None or node.op not in _REPEATED_OPS or depth == _DEEPEST or tensor.kept:
        return tensor
    return recipe(node), fingerprint(node.inputs[0], depth + 1)
