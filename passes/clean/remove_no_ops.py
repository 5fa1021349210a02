from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from onnxrep.graph import Node, Tensor
from onnxrep.graph.window import pad_widths
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


def _keeps_shape(node: Node) -> bool:
    return node.output.size is not None and node.output.shape == node.inputs[0].shape


def _slices_nothing(node: Node) -> bool:
    return _keeps_shape(node) and min(node.argument(4, "steps", [1]) or [0]) > 0


def _pads_nothing(node: Node) -> bool:
    widths = pad_widths(node, node.inputs[0].rank or 0) if node.inputs[0].rank else None
    return widths is not None and not any(map(any, widths))


def _permutes_nothing(node: Node) -> bool:
    return "perm" in node.attrs and list(node.attrs["perm"]) == sorted(node.attrs["perm"])


def _drops_nothing(node: Node) -> bool:
    is_off = node.argument(2, "training_mode", False) is False or node.argument(1, "ratio") == 0
    return is_off and not any(t.users or t.pins for t in node.outputs[1:])


_DOES_NOTHING: dict[str, Callable[[Node], bool]] = {
    "Identity": lambda node: True,
    "Cast": lambda node: node.inputs[0].dtype == node.attrs["to"],
    "CastLike": lambda node: node.inputs[0].dtype == node.inputs[1].dtype != 0,
    "Concat": lambda node: len(node.inputs) == 1,
    "Sum": lambda node: len(node.inputs) == 1,
    "Dropout": _drops_nothing,
    "Expand": _keeps_shape,
    "Flatten": _keeps_shape,
    "Pad": _pads_nothing,
    "Reshape": _keeps_shape,
    "Slice": _slices_nothing,
    "Transpose": _permutes_nothing,
}


@rule(_DOES_NOTHING, Phase.CLEAN)
def remove_no_ops(node: Node, new: Draft) -> Tensor | None:
    """Remove operators that return their input.

        before:  x -> Identity -> Dropout -> Cast to its own type -> y
        after:   x is y

    Also a Reshape, Flatten, Expand, Slice, Pad or Transpose that changes nothing, a Concat or Sum of one tensor, and a
    Cast from fp16 to fp32 and back. An Identity stays where an input and an output, or two outputs, would otherwise
    share a name.
    """
    if node.op == "Cast" and (first := node.inputs[0].producer) and first.op == "Cast":
        types = first.inputs[0].dtype, first.output.dtype, node.output.dtype
        if types == (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.FLOAT16):
            return first.inputs[0]
    return node.inputs[0] if _DOES_NOTHING[node.op](node) and not node.output.kept else None
