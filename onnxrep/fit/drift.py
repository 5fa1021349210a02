"""How far an approximation moves a model: the root-mean-square difference over the original's spread."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import inf, nan

import numpy as np

from onnxrep.check.watch import is_discontinuous
from onnxrep.graph import FLOATS, Model, Node, Tensor
from onnxrep.heads import head_tensors
from onnxrep.ops.activation import Activation
from onnxrep.ops.traits import WEIGHTED

Arrays = Mapping[str, np.ndarray]
DEFAULT_MAX_DRIFT = 0.05
_FINISHING = {"Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Transpose"}


def undecoded_tensors(model: Model) -> list[str]:
    """The last tensors before any decoding: a detector's head, a classifier's logits, or else the outputs.

    After decoding, coordinates would drown the scores, a Softmax would hide all but one class, and NMS the rest.
    """
    heads = head_tensors(model) or []
    past_head = set(heads)
    past_choice: set[Tensor] = set()
    for node in model.graph.nodes:
        if past_head.intersection(node.inputs):
            past_head.update(node.outputs)
        if is_discontinuous(node) or past_choice.intersection(node.inputs):
            past_choice.update(node.outputs)
    found: list[Tensor] = list(heads)
    pending, seen = [(tensor, False) for tensor in model.graph.outputs if tensor not in past_head], set()
    for tensor, in_decoder in pending:
        source = tensor.producer
        if source is None or tensor in seen or tensor.is_constant:
            continue
        seen.add(tensor)
        if source.op in _FINISHING:
            pending.append((source.inputs[0], in_decoder))
        elif _chooses(source, past_choice) or (in_decoder and not _computes_features(source)):
            pending += [(each, True) for each in source.inputs if source.op != "Shape"]
        elif tensor.dtype in FLOATS or not tensor.dtype:
            found.append(tensor)
    return [tensor.name for tensor in found or model.graph.outputs]


def _chooses(node: Node, past_choice: set[Tensor]) -> bool:
    """Whether it is part of a selection such as NMS. Quantization rounds too, but does not end the network."""
    return node.output in past_choice and not _computes_features(node) and "Linear" not in node.op


def _computes_features(node: Node) -> bool:
    return node.op in WEIGHTED or ((found := Activation.at(node)) is not None and found.kind != "Clip")


def drift(pairs: Iterable[tuple[Arrays, Arrays]], names: Sequence[str]) -> float:
    """Of the tensor that moved most, over pairs of the original's values and the approximation's."""
    moments = np.zeros((len(names), 4))
    origins: dict[str, float] = {}
    with np.errstate(all="ignore"):
        for expected, actual in pairs:
            for row, name in zip(moments, names):
                if np.shape(expected[name]) != np.shape(actual[name]):
                    return inf
                values = np.asarray(expected[name], np.float64).ravel()
                error = np.ravel(actual[name]) - values
                centred = values - origins.setdefault(name, values[0] if values.size else 0)
                row += values.size, centred.sum(), np.square(centred).sum(), np.square(error).sum()
        count, total, squares, errors = moments[moments[:, 0] > 0].T
        ratios = np.where(errors == 0, 0, errors / np.maximum(squares - total**2 / count, 0))
    return float(np.sqrt(ratios.max())) if ratios.size else nan
