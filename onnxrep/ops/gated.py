"""SiLU and HardSwish, found by what they compute and so in any spelling."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxrep.graph import Node, Tensor
from onnxrep.graph.evaluate import CannotEvaluate, compute
from onnxrep.ops.activation import Activation

GATED_ENDS = ("Mul", "Div", "HardSwish", "Swish")
_MOST_NODES = 5
_PIECES = {"Add", "Mul", "Div", "Clip", "Relu", "Min", "Max", "HardSigmoid", "HardSwish"}
_TRIED = np.concatenate([np.linspace(-8, 8, 257), [-1e6, -1e3, -30, 30, 1e3, 1e6]]).astype(np.float32)


class Gated(NamedTuple):
    """`x * sigmoid(slope * x)`, or if it is hard, `x * clip(slope * x + 1/2, 0, 1)`."""

    source: Tensor
    output: Tensor
    nodes: list[Node]  # nothing else reads what lies between them
    slope: float
    hard: bool

    @staticmethod
    def at(node: Node) -> Gated | None:
        """The one that ends in this node."""
        if node.op not in GATED_ENDS or node.output.dtype != TensorProto.FLOAT:
            return None
        smooth, pending = Activation.at(node), {node.output}
        nodes: list[Node] = []
        while len(nodes) < _MOST_NODES:
            last = max(pending, key=lambda tensor: tensor.producer.rank if tensor.producer else -1)
            inner = last.producer
            if not inner or (nodes and (last.pins or not set(last.users) <= set(nodes))):
                return None
            if not smooth and (inner.op not in _PIECES or any(t.is_constant and t.size != 1 for t in inner.inputs)):
                return None
            nodes.append(inner)
            pending = pending - {last} | {tensor for tensor in inner.inputs if tensor.name and not tensor.is_constant}
            if smooth and pending == {smooth.source}:
                return Gated(smooth.source, node.output, nodes, smooth.alpha, hard=False)
            if not smooth and len(pending) == 1 and _is_hard_swish(source := next(iter(pending)), node.output):
                return Gated(source, node.output, nodes, 1 / 6, hard=True)
            if not pending:
                return None
        return None


def _is_hard_swish(x: Tensor, y: Tensor) -> bool:
    try:
        found = compute(y, {x: _TRIED})
    except CannotEvaluate:
        return False
    return x.rank == y.rank and np.allclose(found.ravel(), _TRIED * (_TRIED / 6 + 0.5).clip(0, 1), 1e-6, 1e-6)
