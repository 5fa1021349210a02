from __future__ import annotations

from collections import deque

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.ops.resize import Resize
from onnxrep.ops.traits import ARITHMETIC, RESIZES, UNARY
from onnxrep.regions import weights_of
from onnxrep.rewrite.build import reduced
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering
from onnxrep.targets.constraints import axis_of, operand_kind, order_of, reduced_axes

_TO_FIRST, _TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
_ARITHMETIC = ARITHMETIC - {"Mean", "Pow"}
_PASSED = frozenset({*_ARITHMETIC, *UNARY, "Concat"})
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax")
_FARTHEST = 64  # nodes


@lowering([*_PASSED, *_REDUCTIONS, *RESIZES, "Transpose"], mends=(), sinks=True)
def move_channels_first(node: Node, new: Draft) -> Tensor | None:
    """Compute in NCHW what an export from TensorFlow does in NHWC.

        before:  x -> Transpose to NHWC -> Relu -> Mul by a constant for each channel -> Transpose to NCHW -> y
        after:   x -> Relu -> Mul -> y

    A Resize, or arithmetic with a constant for each channel, goes between two Transposes. A Transpose to NHWC sinks
    through activations, arithmetic, Concats and reductions over the pixels toward the one that undoes it, and both go.
    """
    x = next(tensor for tensor in node.inputs if not tensor.is_constant)
    if x.rank != 4:
        return None
    if node.op == "Transpose":
        earlier = x.producer
        undoes = earlier and earlier.op == "Transpose" and order_of(node) == np.argsort(order_of(earlier)).tolist()
        return (
            earlier.inputs[0]
            if earlier and undoes and any(map(new.context.target.objections, (earlier, node)))
            else None
        )
    may_wrap = (
        node.op not in _REDUCTIONS and new.context.target.constraints("Transpose") is not None
    )  # those lower in place too
    wraps = _needs_channels_first(node, new) and (_source(x) or may_wrap)
    if not wraps and not (node.op in _PASSED and _follows_transposes(node) and _leads_to_a_gain(node, new)):
        return None
    if node.op in _REDUCTIONS:
        y = reduced(new, node.op, _first(new, x), [2, 3], node.attrs.get("keepdims", 1))
    elif node.op in RESIZES:
        sizes = (
            each.value[_TO_FIRST] if each.value is not None and each.size == 4 else each for each in node.inputs[1:]
        )
        y = new.like(node, _first(new, x), *sizes)
    elif node.op == "Concat":
        y = new.op("Concat", *(_first(new, each) for each in node.inputs), axis=_TO_FIRST.index(axis_of(node)))
    else:
        y = new.like(node, *(_first(new, each) for each in node.inputs[: None if node.op in _ARITHMETIC else 1]))
    return new.op("Transpose", y, perm=_TO_LAST) if y.rank == 4 else y


def _source(x: Tensor) -> Tensor | None:
    """What a Transpose to NHWC made it of. Two in a row are how `lower-transpose` goes the other way."""
    node = x.producer
    if node is None or node.op != "Transpose" or order_of(node) != _TO_LAST:
        return None
    earlier = node.inputs[0].producer
    return None if earlier and earlier.op == "Transpose" else node.inputs[0]


def _first(new: Draft, x: Tensor) -> Tensor:
    if x.is_constant:
        return x if x.size == 1 else new.weight(weights_of(x).reshape(1, -1, 1, 1), x.dtype)
    return _source(x) or new.op("Transpose", x, perm=_TO_FIRST)


def _varies_only_last(x: Tensor, start: int = 0) -> bool:
    return x.shape is not None and len(x.shape) <= 4 and set(x.shape[start:-1]) <= {1}


def _needs_channels_first(node: Node, new: Draft) -> bool:
    if not new.context.target.objections(node):
        return False
    if node.op in _REDUCTIONS:
        return reduced_axes(node) == [1, 2]
    before, after = node.inputs[0].shape or (), node.output.shape or ()
    if node.op in RESIZES:
        is_plain = not Resize.of(node).crops and not {"axes", "scales"} & set(node.attrs) and len(after) == 4
        is_fixed = all(each.is_constant or not each.name for each in node.inputs[1:])
        return is_plain and is_fixed and before[3] == (after[3] or 0) and before[1] != (after[1] or 0)
    is_of_constant = node.op in _ARITHMETIC and operand_kind(node) == "constant"
    return is_of_constant and all(_varies_only_last(each) for each in node.inputs if each.is_constant)


def _follows_transposes(node: Node) -> bool:
    """Whether moving it takes no new Transpose, but for a gate's, which is only a Reshape."""
    if node.op in UNARY:
        return _source(node.inputs[0]) is not None
    others = [each for each in node.inputs if each.is_constant or not _source(each)]
    if node.op == "Concat" or len(others) == len(node.inputs):
        return not others
    return all(_varies_only_last(x) if x.is_constant else x.rank == 4 and _varies_only_last(x, 1) for x in others)


def _leads_to_a_gain(node: Node, new: Draft) -> bool:
    """Whether a sinking Transpose would meet a node that the target cannot run in NHWC."""
    pending, seen = deque([node]), {node}
    while pending and len(seen) < _FARTHEST:
        current = pending.popleft()
        if current.op == "Transpose" and order_of(current) == _TO_FIRST and new.context.target.objections(current):
            return True
        if current.op in _ARITHMETIC and "operands" in new.context.target.objections(current):
            return True
        if (
            current.op in (*_REDUCTIONS, *RESIZES)
            and current.inputs[0].rank == 4
            and _needs_channels_first(current, new)
        ):
            return True
        for user in current.output.users if current.op in _PASSED else ():
            if user not in seen:
                seen.add(user)
                pending.append(user)
    return False
