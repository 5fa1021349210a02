from __future__ import annotations

import onnx

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.ops.traits import ACTIVATIONS, NORMALISING
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering


@lowering(NORMALISING | ACTIVATIONS, mends=("stated",))
def state_defaults(node: Node, new: Draft) -> list[Tensor]:
    """Write out the attributes whose defaults the target's compiler does not know.

    before:  x -> LayerNormalization -> y
    after:   x -> LayerNormalization, axis -1, epsilon 1e-5 -> y
    """
    known, attrs = onnx.defs.get_schema(node.op, new.opset).attributes, dict(node.attrs)
    for name in set((new.context.target.constraints(node.op) or {})["stated"]) - attrs.keys():
        if name not in known or not known[name].default_value.type:
            raise Refusal(f"{name} has no default")
        attrs[name] = onnx.helper.get_attribute_value(known[name].default_value)
    return new.ops(node.op, *node.inputs, outputs=len(node.outputs), name=node.name, **dict(sorted(attrs.items())))
