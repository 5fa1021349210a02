"""Operators whose fixed sizes ONNX's inference gives, but whose dynamic ones it leaves open."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxrep.graph.ir import Node, Partial
from onnxrep.graph.shapes import broadcast
from onnxrep.graph.size import Dim, Sizes, product
from onnxrep.graph.symbolic import as_sizes
from onnxrep.graph.traits import BROADCASTING


def _flatten(node: Node, shape: Sizes) -> list[Partial]:
    axis = node.attrs.get("axis", 1)
    return [(product(shape[:axis]), product(shape[axis:]))]


def _split(node: Node, shape: Sizes) -> list[Partial]:
    axis, count = node.attrs.get("axis", 0) % len(shape), len(node.outputs)
    widths: Sequence[Dim | None] | None = as_sizes(node.inputs[1]) if node.input(1) else node.attrs.get("split")
    if widths is None and not node.input(1):
        each = (shape[axis] + count - 1) // count
        widths = [each] * (count - 1) + [shape[axis] - each * (count - 1) if "num_outputs" in node.attrs else each]
    return [(*shape[:axis], width, *shape[axis + 1 :]) for width in widths or [None] * count]


def _tile(node: Node, shape: Sizes) -> list[Partial]:
    repeats = as_sizes(node.inputs[1])
    return [tuple(None if k is None else n * k for n, k in zip(shape, repeats, strict=True))] if repeats else []


def _blocks(node: Node, shape: Sizes) -> list[Partial]:
    block, (batch, channels, *pixels) = node.attrs["blocksize"], shape
    if node.op == "DepthToSpace":
        return [(batch, channels // block**2, *(n * block for n in pixels))]
    return [(batch, channels * block**2, *(n // block for n in pixels))]


def _transposed(node: Node, shape: Sizes) -> list[Partial]:
    get, kernel, rank = node.attrs.get, (node.inputs[1].sizes or ())[2:], len(shape) - 2
    if get("output_shape") or get("auto_pad", "NOTSET") != "NOTSET" or len(kernel) != rank:
        return []
    pads, extras = get("pads") or [0] * 2 * rank, get("output_padding") or [0] * rank
    strides, dilations = (get(name) or [1] * rank for name in ("strides", "dilations"))
    full = ((n - 1) * stride + (k - 1) * step + 1 for n, stride, k, step in zip(shape[2:], strides, kernel, dilations))
    return [(shape[0], None, *(n + extras[i] - pads[i] - pads[rank + i] for i, n in enumerate(full)))]


def _broadcasting(node: Node, shape: Sizes) -> list[Partial]:
    sizes = broadcast(*(tensor.sizes for tensor in node.inputs))
    return [] if sizes is None else [sizes]


def _matmul(node: Node, shape: Sizes) -> list[Partial]:
    other = node.inputs[1].sizes or ()
    if min(len(shape), len(other)) < 2:
        return []
    return [(*(broadcast(shape[:-2], other[:-2]) or ()), shape[-2], other[-1])]


# Each gives the sizes of as many outputs as it knows.
DYNAMIC_RULES: dict[str, Callable[[Node, Sizes], list[Partial]]] = {
    **dict.fromkeys(BROADCASTING, _broadcasting),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    "ConvTranspose": _transposed,
    "Flatten": _flatten,
    "MatMul": _matmul,
    "Split": _split,
    "Tile": _tile,
}
