from __future__ import annotations

from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.graph.size import product
from onnxrep.regions.moves.layout import Layout, NotStrided
from onnxrep.regions.moves.runs import runs_into
from onnxrep.regions.moves.spell import reshaping
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule

_JOINS = {"ReduceSum": "Sum", "ReduceMean": "Mean"}


@rule(_JOINS, Phase.CLEAN)
def unstack_sums(node: Node, new: Draft) -> Tensor | None:
    """Add tensors directly, where they are stacked and then summed.

        before:  a, b, c -> Unsqueeze each -> Concat -> ReduceSum over the new axis -> y
        after:   a, b, c -> Sum -> y

    A ReduceMean becomes a Mean. The stack may be reshaped or transposed first. Branches of one source then merge.
    """
    x, axes = node.inputs[0], node.argument(1, "axes")
    if not axes or not x.sizes or x.dtype not in FLOATS or x.is_constant or not x.sole_user or node.output.kept:
        return None
    for stack, layout in [(x, Layout.of(x.sizes)), *((run.source, run.layout) for run in runs_into(x))]:
        concat = stack.private_producer
        if concat and concat.op == "Concat" and _sums_the_parts(concat, layout, axes):
            sizes, wanted = concat.inputs[0].sizes, node.output.sizes
            if (step := reshaping(sizes, wanted)) or sizes == wanted:
                total = new.op(_JOINS[node.op], *concat.inputs)
                return step(new, total) if step and sizes != wanted else total
    return None


def _sums_the_parts(concat: Node, layout: Layout, axes: list[int]) -> bool:
    sizes, count = concat.inputs[0].sizes, len(concat.inputs)
    if not sizes or 0 in sizes or any(part.sizes != sizes for part in concat.inputs):
        return False
    axis, reduced = concat.attrs["axis"] % len(sizes), sorted({each % len(layout.sizes) for each in axes})
    try:
        parts = Layout.of(layout.source).reshaped((product(sizes[:axis]), count, product(sizes[axis:])))
        terms = layout.transposed([*reduced, *(each for each in range(len(layout.sizes)) if each not in reduced)])
        is_in_order = (terms.loops, terms.offset) == (parts.transposed((1, 0, 2)).loops, 0)
    except NotStrided:
        return False
    return is_in_order and product(terms.sizes[: len(reduced)]) == count
