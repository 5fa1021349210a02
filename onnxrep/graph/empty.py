"""Whether a tensor can have no elements, given that the model's inputs have some."""

from __future__ import annotations

from onnxrep.graph.ir import Tensor
from onnxrep.graph.size import lowest, names_in

_SELECTING = frozenset({"NonZero", "NonMaxSuppression", "Compress", "Unique", "If", "Loop"})


def may_be_empty(tensor: Tensor) -> bool:
    """Besides a stated size of zero, only a selection by value makes one, as when nothing is detected."""
    if tensor.size is not None:
        return tensor.size == 0
    model = tensor.graph.model
    if "selects" not in model.inferred:
        model.inferred["selects"] = any(node.op in _SELECTING for graph in model.graphs() for node in graph.nodes)
    if tensor.sizes is None or not model.inferred["selects"]:
        return model.inferred["selects"] or 0 in (tensor.shape or ())
    given = {size for source in model.graph.inputs for size in source.sizes or ()}
    return any(size == 0 or lowest(size, least=1) < 0 or not names_in(size) <= given for size in tensor.sizes)
