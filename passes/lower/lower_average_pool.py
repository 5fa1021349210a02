from __future__ import annotations

from onnxrep.graph import Node, Tensor
from onnxrep.rewrite.build import power, scaled
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.lowering import lowering


@lowering(["AveragePool"], mends=("counts_padding",))
def lower_average_pool(node: Node, new: Draft) -> Tensor:
    """Correct a pool that counts its padding into one that does not.

        before:  x -> AveragePool that leaves its padding out -> y
        after:   x ------------> AveragePool ----------+
                 x -> 0x + 1 -> AveragePool -> Pow -1 -+-> Mul -> y

    The second pool gives the share of each window that lies inside the image.
    """
    x, attrs = node.inputs[0], {**node.attrs, "count_include_pad": 1}
    total = new.op("AveragePool", x, name=node.name, **attrs)
    share = new.op("AveragePool", scaled(new, x, 0.0, 1.0), **attrs)
    return new.op("Mul", total, power(new, share, -1))
