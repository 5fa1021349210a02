"""Operators whose meaning changed between opsets in a way that their schemas do not show.

Each function adjusts the call, or returns the tensors that replace it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
from onnx import TensorProto

from onnxrep.errors import Refusal
from onnxrep.graph import FLOATS, Tensor
from onnxrep.graph.empty import may_be_empty
from onnxrep.graph.symbolic import as_sizes
from onnxrep.ops.traits import REDUCTIONS
from onnxrep.rewrite.call import Call, known, require_known_values
from onnxrep.rewrite.revised_resize import revise_resize

Revised = list[Tensor] | None


def _softmax(call: Call) -> Revised:
    """Below opset 13 it works on the axis and all later ones together."""
    if not call.rises_to(13) and not call.falls_below(13):
        return None
    axis = call.attrs["axis"] = call.attrs.get("axis", 1 if call.opset < 13 else -1)
    if axis == -1 or set((call.x.shape or ())[axis % call.rank + 1 :]) <= {1}:
        return None
    if call.opset < 13:
        rows = call.then(call.op, call.then("Flatten", call.x, axis=axis), axis=1)
        return [call.then("Reshape", rows, call.then("Shape", call.x))]
    order = list(range(call.rank))
    order[axis], order[-1] = order[-1], order[axis]
    rows = call.then(call.op, call.then("Transpose", call.x, perm=order), axis=call.rank - 1)
    return [call.then("Transpose", rows, perm=order)]


def _reduction(call: Call) -> Revised:
    if call.falls_below(13 if call.op == "ReduceSum" else 18) and call.attrs.pop("noop_with_empty_axes", 0):
        if (axes := call.input(1)) and known(axes, "axes"):
            return None
        if call.op not in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"):
            raise Refusal("that opset cannot reduce over no axis")
        return [call.x]
    return None


def _split(call: Call) -> Revised:
    widths, count, axis = call.input(1), call.outputs, call.attrs.get("axis", 0)
    if call.rises_to(18) and not widths and "split" not in call.attrs:
        call.attrs["num_outputs"] = count
    if call.falls_below(18) and call.attrs.pop("num_outputs", None):
        size = call.x.sizes[axis] if call.x.sizes else None
        if size is not None and size % count == 0:
            return None
        if isinstance(size, int):
            each = -(-size // count)
            call.attrs["split"] = [each] * (count - 1) + [size - each * (count - 1)]
            return None
        whole = call.then("Gather", call.then("Shape", call.x), np.array([axis], np.int64))
        step = call.then("Div", call.then("Add", whole, count - 1), count)
        return _pieces(call, [step] * count)
    if call.falls_below(13) and widths and not widths.is_constant:
        return _pieces(call, [call.then("Gather", widths, np.array([i], np.int64)) for i in range(count)])
    return None


def _pieces(call: Call, widths: list[Tensor]) -> list[Tensor]:
    cuts = [call.constant([0], TensorProto.INT64)]
    for width in widths:
        cuts.append(call.then("Add", cuts[-1], width))
    return [call.then("Slice", call.x, *ends, axes=[call.attrs.get("axis", 0)]) for ends in pairwise(cuts)]


def _reshape(call: Call) -> None:
    """A size of zero is asked for only of an empty tensor."""
    if call.falls_below(14) and call.attrs.pop("allowzero", 0) and may_be_empty(call.x):
        wanted, sizes = as_sizes(call.inputs[1] or call.x), call.x.sizes or ()
        if wanted is None or any(
            not (isinstance(n, int) and n) and (n,) != sizes[i : i + 1] for i, n in enumerate(wanted)
        ):
            raise Refusal("its input may be empty, and that opset has no allowzero")


def _shape(call: Call) -> Revised:
    if not call.falls_below(15) or not call.attrs:
        return None
    starts, ends = [call.attrs.get("start", 0)], [call.attrs.get("end", 2**31 - 1)]
    return [call.then("Slice", call.then("Shape", call.x), starts=starts, ends=ends)]


def _slice(call: Call) -> None:
    if call.falls_below(10) and (steps := call.input(4)) and set(known(steps, "steps")) == {1}:
        call.inputs.pop()


def _pad(call: Call) -> None:
    require_known_values(call)
    if call.falls_below(18) and (axes := call.input(3)) and (pads := call.inputs[1]):
        widths = np.zeros((2, call.rank), np.int64)
        widths[:, known(axes, "axes")] = np.reshape(known(pads, "pads"), (2, -1))
        call.inputs[1:] = call.new.constant(widths.ravel()), call.inputs[2]


def _pool(call: Call) -> None:
    if set(call.attrs.get("dilations", ())) == {1} and call.new.opset < (10 if call.op == "MaxPool" else 19):
        del call.attrs["dilations"]


def _bounds(call: Call) -> Revised:
    """Integers came to Min, Max and Clip in opset 12."""
    if not call.falls_below(12) or call.x.dtype in FLOATS or not call.x.dtype:
        return None
    result, kinds = call.x, ("Max", "Min") if call.op == "Clip" else [call.op] * len(call.inputs)
    for kind, bound in zip(kinds, call.inputs[1:]):
        if bound:
            result = call.then("Where", call.then("Less" if kind == "Max" else "Greater", result, bound), bound, result)
    return [result]


def _power(call: Call) -> None:
    if call.falls_below(12) and call.x.dtype in FLOATS and (exponent := call.inputs[1]):
        call.inputs[1] = call.cast(exponent, call.x.dtype)


def _cast_like(call: Call) -> Revised:
    return [call.cast(call.x, like.dtype)] if (like := call.inputs[1]) and like.dtype and not call.attrs else None


def _gemm(call: Call) -> None:
    if call.falls_below(11) and not call.input(2):
        call.inputs[2:] = [call.constant([0], call.x.dtype)]


def _quantising(call: Call) -> None:
    if call.falls_below(13) and (scale := call.inputs[1]):
        if scale.size != 1:
            raise Refusal("that opset has no scale for each channel")
        call.attrs.pop("axis", None)


def _grid_sample(call: Call) -> None:
    mode = call.attrs.get("mode", "nearest")
    if call.falls_below(20) and call.rank != 4:
        raise Refusal("that opset samples only images")
    if mode != "nearest":
        call.attrs["mode"] = "bi" * (call.new.opset < 20) + mode.removeprefix("bi")


def _roi_align(call: Call) -> None:
    key = "coordinate_transformation_mode"
    if call.rises_to(16):
        call.attrs[key] = "output_half_pixel"
    elif call.falls_below(16) and call.attrs.pop(key, None) != "output_half_pixel":
        raise Refusal(f"that opset has no {key} = half_pixel")


def _fourier(call: Call) -> None:
    if not call.input(2):
        call.attrs.setdefault("axis", 1 if call.opset < 20 else -2)


def _scatter(call: Call) -> Revised:
    return call.write(replace(call, op="ScatterElements", opset=11)) if call.rises_to(11) else None


REVISIONS: dict[str, Callable[[Call], Revised]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("Resize", "Upsample"), revise_resize),
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool"), _pool),
    **dict.fromkeys(("Min", "Max", "Clip"), _bounds),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantising),
    **dict.fromkeys(("ScatterND", "ScatterElements"), require_known_values),
    "CastLike": _cast_like,
    "DFT": _fourier,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "Pad": _pad,
    "Pow": _power,
    "Reshape": _reshape,
    "RoiAlign": _roi_align,
    "Scatter": _scatter,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
}
