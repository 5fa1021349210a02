"""Constraints against what a compiler builds without a word, but as something else."""

from __future__ import annotations

from onnxrep.graph import Node
from onnxrep.ops.resize import Resize
from onnxrep.ops.traits import RESIZES
from onnxrep.targets.constraints import constraint

_CENTRED = ("half_pixel", "pytorch_half_pixel")


@constraint(bool, RESIZES)
def usual_coordinates(node: Node, _: bool) -> str | None:
    resize = Resize.of(node)
    if resize.mode != "nearest":
        is_usual = resize.transform in (*_CENTRED, "align_corners") and not resize.antialias
        return None if is_usual else f"it interpolates with {'antialias' if resize.antialias else resize.transform}"
    sizes = zip(node.inputs[0].shape or (), node.output.shape or ())
    repeats = all(new % old == 0 for old, new in sizes if old and new) and resize.rounding.startswith("round")
    if (resize.transform, resize.rounding) == ("asymmetric", "floor") or (resize.transform in _CENTRED and repeats):
        return None
    return f"it picks pixels by {resize.transform} and {resize.rounding}"


@constraint(bool, ["Pad"])
def not_before_max_pool(node: Node, _: bool) -> str | None:
    is_filled = node.attrs.get("mode", "constant") == "constant"
    return "a MaxPool reads it" if is_filled and any(user.op == "MaxPool" for user in node.output.users) else None
