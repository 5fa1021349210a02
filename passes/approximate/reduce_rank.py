from __future__ import annotations

from onnxrep.algebra.low_rank import Factors, factor_windows
from onnxrep.graph import Node, Tensor
from onnxrep.graph.window import window_attributes
from onnxrep.ops.linear import Linear
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import Phase, rule


@rule(("Conv",), Phase.APPROXIMATE, exact=False)
def reduce_rank(node: Node, new: Draft) -> Tensor | None:
    """Split a convolution into two thinner ones, at the rank that its weights were fitted to.

        before:  x -> Conv 3x3, 256 to 256 channels -> y
        after:   x -> Conv 3x1, 256 to 192 channels -> Conv 1x3, 192 to 256 channels -> y

    It acts only for `--max-loss` and `--speed-up`, on a 2-D Conv without groups. A 1x1 kernel becomes two of 1x1.
    """
    rank, layer = new.context.fitted.get(node.output.name), Linear(node, node.input(2))
    if rank is None or node.graph is not node.graph.model.graph or node.made_by == "reduce-rank":
        return None
    factors, (first, second) = Factors.of(layer.kernel(), rank), factor_windows(layer.axes)
    between = new.op("Conv", layer.source, factors.down, **window_attributes(first))
    return new.op("Conv", between, factors.across, layer.bias, name=node.name, **window_attributes(second))
