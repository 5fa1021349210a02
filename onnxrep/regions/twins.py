"""Recognising nodes that compute alike."""

from __future__ import annotations

from collections.abc import Hashable

from onnxrep.graph import Node, Tensor
from onnxrep.graph.storage import LARGE_BYTES


def recipe(node: Node) -> Hashable:
    """All that decides a node's result, besides its first input."""
    return node.op, repr(sorted(node.attrs.items())), *map(setting, node.inputs[1:])


def setting(tensor: Tensor) -> Hashable:
    """A small constant by its value, and any other tensor by its identity."""
    value = tensor.value if (tensor.nbytes or 0) < LARGE_BYTES else None
    return tensor if value is None else (value.dtype, value.shape, value.tobytes())
