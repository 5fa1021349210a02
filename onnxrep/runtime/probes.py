"""Nodes that reduce an inner tensor inside onnxruntime, so that all of it need not be kept to the end of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_RUN = 4  # places at each end of an axis, and in its middle


def add_samples(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """For each of these tensors, the name of one that holds all its channels at a few places."""
    nodes, names = [], {}
    indices: dict[int, str] = {}
    for node in graph.node:
        nodes.append(node)
        for name in (name for name in node.output if name in shapes):
            names[name] = name
            for axis, size in list(enumerate(shapes[name]))[2:]:
                if size > 3 * _RUN:
                    inputs = [names[name], indices.setdefault(size, f"places among {size} (sampled)")]
                    names[name] = f"{name} (sampled along {axis})"
                    nodes.append(helper.make_node("Gather", inputs, [names[name]], axis=axis))
    for size, name in indices.items():
        places = np.add.outer([0, (size - _RUN) // 2, size - _RUN], np.arange(_RUN)).ravel().astype(np.int64)
        nodes.insert(0, helper.make_node("Constant", [], [name], value=numpy_helper.from_array(places)))
    ordered = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(ordered.node)
    return names


def add_extremes(graph: onnx.GraphProto, name: str) -> list[str]:
    as_float, ends = f"{name} (float)", _extreme_names(name)
    graph.node.append(helper.make_node("Cast", [name], [as_float], to=onnx.TensorProto.FLOAT))
    graph.node.extend(helper.make_node(op, [as_float], [end]) for op, end in zip(("ReduceMin", "ReduceMax"), ends))
    return ends


def _extreme_names(name: str) -> list[str]:
    return [f"{name} (lowest)", f"{name} (highest)"]


def extremes_of(values: Mapping[str, Any], name: str) -> tuple[float, float]:
    lowest, highest = (values[end] for end in _extreme_names(name))
    return float(lowest.min(initial=np.inf)), float(highest.max(initial=-np.inf))
