"""Several models that are measured side by side: what each is called, and the size at which they are compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model, ModelSource
from onnxrep.graph.ir import Shape
from onnxrep.graph.totals import assumed_shapes


def flattened(models: Sequence[Any]) -> list[ModelSource]:
    """Models may be given one by one or as a list."""
    return [model for each in models for model in (each if isinstance(each, list | tuple) else [each])]


def model_names(sources: Sequence[ModelSource]) -> list[str]:
    """The files' names, or their paths where the names alone would not tell them apart."""
    if not sources:
        raise OnnxrepError("no model was given")
    paths = [f"model {n}" if isinstance(each, onnx.ModelProto) else str(each) for n, each in enumerate(sources, 1)]
    names = [Path(path).name for path in paths]
    return names if len(set(names)) == len(set(paths)) else paths


@contextmanager
def about(name: str) -> Iterator[None]:
    """Makes an error say which model it is about."""
    try:
        yield
    except OnnxrepError as error:
        if name not in str(error):
            error.args = (f"{name}: {error}",)
        raise


def comparable_shapes(model: Model, lineup: Sequence[Model]) -> dict[str, list[int]]:
    """A size for each dynamic input: that of another model's fixed input if it fits, or else the assumed one."""
    shapes = assumed_shapes(model, {})
    for place, tensor in enumerate(model.graph.inputs):
        fixed = (each.shape for other in lineup for each in other.graph.inputs[place : place + 1] if each.size)
        if tensor.name in shapes and (shape := next((s for s in fixed if _fits(s, tensor.shape)), None)):
            shapes[tensor.name] = [size or 1 for size in shape]
    return shapes


def _fits(fixed: Shape | None, dynamic: Shape | None) -> bool:
    if fixed is None or dynamic is None or len(fixed) != len(dynamic):
        return False
    return all(wanted in (None, size) for size, wanted in zip(fixed, dynamic))
