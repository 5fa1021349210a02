from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.graph.window import slice_windows
from onnxrep.regions.lift import OPEN_END
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering


@lowering(["Slice"])
def slices_to_split(node: Node, new: Draft) -> Tensor | None:
    """Turn Slices that together cover a tensor into one Split.

        before:  x -> Slice of the first half -> a
                 x -> Slice of the second half -> b
        after:   x -> Split -> a, b

    A Slice that overlaps others becomes a Concat of its parts.
    """
    x, own = node.inputs[0], _span(node)
    if own is None or new.context.target.constraints("Split") is None:
        return None
    if node in new.memo:  # an earlier sibling found a gap, and each reading all the others would be quadratic
        return None
    axis = own[0]
    siblings = (user for user in (node, *x.users) if user.op == "Slice" and user.graph is node.graph)
    spans = {user: found[1] for user in siblings if (found := _span(user)) and found[0] == axis}
    cuts = sorted({0, (x.shape or ())[axis] or 0, *(end for span in spans.values() for end in (span.start, span.stop))})
    starts, stops = Counter(span.start for span in spans.values()), Counter(span.stop for span in spans.values())
    if not all(accumulate(starts[cut] - stops[cut] for cut in cuts[:-1])):
        new.memo.update(spans)
        return None
    parts = new.split(x, np.diff(cuts).tolist(), axis)
    for user, span in spans.items():
        first, *others = parts[bisect_left(cuts, span.start) : bisect_left(cuts, span.stop)]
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
