from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from onnxrep.graph import Node, Tensor
from onnxrep.graph.window import pad_widths
from onnxrep.regions.moves.runs import STRIDED_OPS, layout_after
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


def _moves_nothing(node: Node) -> bool:
    if "perm" in node.attrs and list(node.attrs["perm"]) == sorted(node.attrs["perm"]):  # with or without a shape
        return True
    layout = layout_after([node]) if node.output.sizes == node.inputs[0].sizes else None
    return layout is not None and layout.is_identity


def _pads_nothing(node: Node) -> bool:
    widths = pad_widths(node, node.inputs[0].rank or 0) if node.inputs[0].rank else None
    return widths is not None and not any(map(any, widths))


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
    "Pad": _pads_nothing,
    "Split": lambda node: len(node.outputs) == 1,
    **dict.fromkeys(STRIDED_OPS, _moves_nothing),
}


@rule(_DOES_NOTHING, Phase.CLEAN)
def remove_no_ops(node: Node, new: Draft) -> Tensor | None:
    """Remove operators that return their input.

        before:  x -> Identity -> Dropout -> Cast to its own type -> y
        after:   x is y

    Also a reshape, Expand, Tile, Slice, Gather, Pad or Transpose that changes nothing at any size, a Concat, Split or
    Sum of one tensor, and a Cast from fp16 to fp32 and back. An Identity stays where an input and an output, or two
    outputs, would otherwise share a name.
    """
    if node.op == "Cast" and (first := node.inputs[0].producer) and first.op == "Cast":
        types = first.inputs[0].dtype, first.output.dtype, node.output.dtype
        if types == (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.FLOAT16):
            return first.inputs[0]
    return node.inputs[0] if _DOES_NOTHING[node.op](node) and not node.output.kept else None
