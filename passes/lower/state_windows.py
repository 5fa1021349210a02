from __future__ import annotations

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering
from onnxrep.targets.constraints import WINDOWED


@lowering(WINDOWED, mends=("stated",))
def state_windows(node: Node, new: Draft) -> list[Tensor]:
    """Write out a window's size, strides and pads, where the target's compiler would miss them or guess wrong.

    before:  x -> MaxPool 3x3 -> y
    after:   x -> MaxPool 3x3, stride 1 -> y
    """
    kernel = node.attrs.get("kernel_shape") or (node.inputs[1].shape or (None,) * 3)[2:]
    implied = {"kernel_shape": tuple(kernel), "strides": (1,) * len(kernel), "dilations": (1,) * len(kernel)}
    if node.attrs.get("auto_pad", "NOTSET") == "NOTSET":
        implied["pads"] = (0, 0) * len(kernel)
    missing = set((new.context.target.constraints(node.op) or {})["stated"]) - node.attrs.keys()
    if None in kernel or not missing <= implied.keys():
        raise Refusal(f"its {' and '.join(sorted(missing))} cannot be written out")
    attrs = {**node.attrs, **{name: implied[name] for name in sorted(missing)}}
    return new.ops(node.op, *node.inputs, outputs=len(node.outputs), name=node.name, **attrs)
