from __future__ import annotations

import numpy as np

from onnxrep.graph import Draft, Node, Tensor
from onnxrep.graph.window import slice_windows
from onnxrep.regions.lift import OPEN_END
from onnxrep.targets import Target
from onnxrep.targets.rule import lowering


@lowering(["Slice"])
def slices_to_split(node: Node, new: Draft, target: Target) -> Tensor | None:
    """Turn Slices that together cover a tensor into one Split.

        before:  x -> Slice of the first half -> a
                 x -> Slice of the second half -> b
        after:   x -> Split -> a, b

    A Slice that overlaps others becomes a Concat of its parts.
    """
    x, own = node.inputs[0], _span(node)
    if own is None or target.constraints("Split") is None:
        return None
    axis = own[0]
    siblings = (user for user in x.users if user.op == "Slice" and user.graph is node.graph)
    spans = {user: found[1] for user in siblings if (found := _span(user)) and found[0] == axis}
    cuts = sorted({0, (x.shape or ())[axis] or 0, *(end for span in spans.values() for end in (span.start, span.stop))})
    if not all(any(cut in span for span in spans.values()) for cut in cuts[:-1]):
        return None
    parts = dict(zip(cuts, new.split(x, np.diff(cuts).tolist(), axis)))
    for user, span in spans.items():
        first, *others = (part for cut, part in parts.items() if cut in span)
        new.also[user] = new.op("Concat", first, *others, axis=axis) if others else first
    return new.also.pop(node)


def _span(node: Node) -> tuple[int, range] | None:
    """The one axis that a Slice cuts, other than the batch, and the neighbouring places that it keeps."""
    shape = node.inputs[0].shape or ()
    cuts = []
    for axis, (cut, size) in enumerate(zip(slice_windows(node, len(shape)) or (), shape)):
        kept = range(size or OPEN_END)[cut]
        if kept != range(size or OPEN_END):
            if not (axis and size and kept and kept.step == 1):
                return None
            cuts.append((axis, kept))
    return cuts[0] if len(cuts) == 1 else None
