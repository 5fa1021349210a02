"""Upsample and Resize, from any opset to any other."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxrep.errors import Refusal
from onnxrep.graph import Tensor
from onnxrep.rewrite.call import Call, known, require_known_values


def revise_resize(call: Call) -> None:
    require_known_values(call)
    attrs, opset = call.attrs, call.new.opset
    scales: Tensor | None
    if call.opset < 11:
        scales = call.input(1) or call.constant(attrs.pop("scales"), TensorProto.FLOAT)
        mode = attrs.get("mode", "nearest").replace("bilinear", "linear")
        if opset >= 11 and mode == "nearest" and call.op == "Resize" and min(known(scales, "scales")) < 1:
            raise Refusal("opset 10 does not say which pixel is the nearest when shrinking")
        roi, sizes = None, None
        attrs.update(mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    else:
        roi, scales, sizes = (t if (t := call.input(i)) and t.size != 0 else None for i in (1, 2, 3))
    transform = attrs.get("coordinate_transformation_mode", "half_pixel")
    if transform == "tf_half_pixel_for_nn" and opset >= 13:
        raise Refusal("that opset has no tf_half_pixel_for_nn")
    if call.falls_below(18) and (axes := attrs.pop("axes", None)):
        if transform == "tf_crop_and_resize":
            raise Refusal("it crops along stated axes")
        places = list(range(call.rank))
        for i, axis in enumerate(axes):
            places[axis] = call.rank + i
        rest = call.then("Shape", call.x) if sizes else call.constant([1] * call.rank, TensorProto.FLOAT)
        whole = call.then("Gather", call.then("Concat", rest, sizes or scales, axis=0), np.array(places, np.int64))
        roi, scales, sizes = None, None if sizes else whole, sizes and whole
    call.op, call.opset = "Resize" if opset >= 10 else "Upsample", call.opset if min(call.opset, opset) >= 11 else opset
    if opset >= 11:
        nothing = call.constant([], TensorProto.FLOAT) if opset < 13 else None
        call.inputs[1:] = roi or nothing, scales or nothing, sizes
        return
    _as_upsample(call, scales, sizes)


def _as_upsample(call: Call, scales: Tensor | None, sizes: Tensor | None) -> None:
    get, shape = call.attrs.get, call.x.shape
    if sizes and (not shape or None in shape):
        raise Refusal("that opset has no sizes, and its input's are dynamic")
    factors = np.divide(known(sizes, "sizes"), shape) if sizes else np.array(known(scales or call.x, "scales"))  # type: ignore[arg-type]
    mode, transform = get("mode", "nearest"), get("coordinate_transformation_mode", "half_pixel")
    rounding, is_whole = get("nearest_mode", "round_prefer_floor"), not (factors % 1).any()
    is_plain = transform == "asymmetric" and (mode == "linear" or (mode, rounding) == ("nearest", "floor"))
    repeats = is_whole and mode == "nearest" and transform.endswith("half_pixel") and rounding.startswith("round")
    stretches = get("keep_aspect_ratio_policy", "stretch") == "stretch" and not get("antialias")
    if not (is_plain or repeats) or factors.min() < 1 or (sizes and not is_whole) or not stretches:
        raise Refusal("that opset only enlarges, by scales, with asymmetric coordinates")
    call.inputs[1:], call.attrs = [], {"mode": mode}
    if call.new.opset < 9:
        call.attrs["scales"] = factors.tolist()
    else:
        call.inputs.append(call.constant(factors.tolist(), TensorProto.FLOAT))
