from __future__ import annotations

from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.graph.storage import to_array
from onnxrep.regions.emit import padded
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule("Concat", Phase.CLEAN)
def concat_to_pad(node: Node, new: Draft) -> Tensor | None:
    """Write a Concat of one tensor and zeros as a Pad.

        before:  x, ConstantOfShape -> Concat -> y
        after:   x -> Pad -> y

    The zeros leave the file, and a convolution or pool after the Pad can absorb it.
    """
    if node.output.dtype not in FLOATS or node.output.kept or not (rank := node.output.rank):
        return None
    axis, others = node.attrs["axis"] % rank, [x for x in node.inputs if not _is_zero(x)]
    if len(others) != 1 or others[0].is_constant or len(node.inputs) == 1:
        return None
    pads, end = [0] * 2 * rank, 0
    for x in node.inputs:
        if x is others[0]:
            end = rank
        elif x.shape and (width := x.shape[axis]) is not None:
            pads[end + axis] += width
        else:
            return None
    return padded(new, others[0], pads)


def _is_zero(x: Tensor) -> bool:
    if x.producer and x.producer.op == "Expand":
        x = x.producer.inputs[0]
    if x.producer and x.producer.op == "ConstantOfShape":
        return "value" not in x.producer.attrs or not to_array(x.producer.attrs["value"]).any()
    return (values := x.value) is not None and not values.any()
