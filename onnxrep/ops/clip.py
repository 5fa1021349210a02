"""Reading and drafting a Clip at any opset."""

from __future__ import annotations

import numpy as np

from onnxrep.graph import Builder, Node, Tensor

LARGEST = float(np.finfo(np.float32).max)  # stands for no bound


def clipped(new: Builder, x: Tensor, lowest: float, highest: float) -> Tensor:
    if new.opset < 11:
        return new.op("Clip", x, min=float(lowest), max=float(highest))
    return new.op("Clip", x, np.array(lowest, np.float64), np.array(highest, np.float64))


def bounds_of(node: Node | None) -> tuple[float | None, float | None]:
    """Those that a node puts on its result. One that is computed at run time is None."""
    if node is None or node.op != "Clip":
        return 0.0 if node and node.op == "Relu" else -LARGEST, LARGEST
    lowest, highest = node.argument(1, "min", -LARGEST), node.argument(2, "max", LARGEST)
    return tuple(None if each is None else float(np.ravel(each)[0]) for each in (lowest, highest))  # type: ignore[return-value]
