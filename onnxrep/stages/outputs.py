"""Changing where a model ends."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model
from onnxrep.rewrite.driver import Driver


def keep_outputs(model: Model, names: Sequence[str]) -> None:
    """End the graph at the named tensors."""
    tensors = model.graph.tensors() | {tensor.name: tensor for tensor in model.graph.outputs}
    names = [name if name in tensors else name.strip() for name in names if name.strip()]
    if not names:
        raise OnnxrepError("--outputs names no tensor")
    for name in names:
        if name not in tensors:
            written = [node.output.name for node in model.graph.nodes if node.name == name]
            close = written or get_close_matches(name, list(tensors)[-5000:], 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise OnnxrepError(f"--outputs names {name!r}, which is not a tensor of the model{hint}")
        if tensors[name].info is None and not tensors[name].dtype:
            raise OnnxrepError(f"{name!r} cannot become an output, because its type is unknown")
    if "head" in model.record:
        from onnxrep.heads import Head

        if (head := Head.recorded(model)) and not {*head.outputs, *head.prototypes} <= set(names):
            del model.record["head"]
    Driver(model).end_at([tensors[name] for name in dict.fromkeys(names)])
