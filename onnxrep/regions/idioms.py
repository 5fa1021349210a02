"""Operators that exporters spell out and compilers put together again, provided that every piece is still there."""

from __future__ import annotations

from onnxrep.graph import Node


def ends_an_idiom(node: Node) -> bool:
    """Whether a scale or shift by a constant is the last piece of a GELU, a HardSwish, or a layer or RMS norm."""
    if node.op == "Add":
        return any(map(_is_gain_of_a_norm, _feeding(node, "Mul")))
    if node.op not in ("Mul", "Div"):
        return False
    is_scalar = any(tensor.is_constant and tensor.size == 1 for tensor in node.inputs)
    return (is_scalar and any(map(_is_gated, _feeding(node, "Mul")))) or _is_gain_of_a_norm(node)


def _feeding(node: Node, *ops: str) -> list[Node]:
    return [t.producer for t in node.inputs if t.producer and t.producer.op in ops and not t.is_constant]


def _is_gated(product: Node) -> bool:
    """`x * (1 + erf(...))`, `x * (1 + tanh(...))` or `x * clip(x + 3)`."""
    is_gelu = any(_feeding(add, "Erf", "Tanh") for add in _feeding(product, "Add"))
    is_hard_swish = any(_feeding(clip, "Add") for clip in _feeding(product, "Clip"))
    return not any(tensor.is_constant for tensor in product.inputs) and (is_gelu or is_hard_swish)


def _is_gain_of_a_norm(node: Node) -> bool:
    """`x / sqrt(...) * gain` or `x * (1 / sqrt(...)) * gain`, perhaps with a Cast before the gain."""
    if node.op != "Mul" or not any(tensor.is_constant for tensor in node.inputs):
        return False
    quotients = [each for reader in (node, *_feeding(node, "Cast")) for each in _feeding(reader, "Div", "Mul")]
    return any(
        _feeding(each, "Sqrt")
        for quotient in quotients
        for each in (quotient, *_feeding(quotient, "Reciprocal", "Div"))
    )
