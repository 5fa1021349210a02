from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxrep.algebra import Affine, Cost, CostModel, stack
from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.ops.traits import RESIZES
from onnxrep.regions import POINTWISE_OPS
from onnxrep.regions.lift import lift
from onnxrep.regions.resize import repeated_like, repetition
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.rule import rule

MOST_READERS = 8


@rule("Conv")
def convolve_before_resize(node: Node, new: Draft) -> Tensor | None:
    """Move a pointwise convolution before the nearest Resize that it reads, where there are fewer pixels.

        before:  a -> Resize -+
                 b -----------+-> Concat -> Conv 1x1 -> y
        after:   a -> Conv 1x1 -> Resize -+
                 b -> Conv 1x1 -----------+-> Add -> y

    Without the Concat, the two simply change places. It applies only when pointwise convolutions are all that read the
    enlarged tensor, which then disappears; several of them share the early convolution. This is the top-down path of
    a YOLO's neck.
    """
    source = node.inputs[0]
    join = source.producer
    is_concat = join is not None and join.op == "Concat" and join.attrs["axis"] % (source.rank or 1) == 1
    if source.pins or source.graph is not node.graph or not join or not (is_concat or join.op in RESIZES):
        return None
    parts = join.inputs if is_concat else [source]
    factors = [(repetition(part.producer) or 1) if part is source or part.sole_user else 1 for part in parts]
    if max(factors) <= 1 or len(source.users) > MOST_READERS:
        return None
    maps = {user: affine for user in source.users if (affine := _movable(user, node))}
    widths = [(part.shape or (0, 0))[1] or 0 for part in parts]
    if len(maps) < len(source.users) or not all(widths):
        return None
    place = int(np.argmax([width * (1 - 1 / factor) for width, factor in zip(widths, factors)]))
    if not _pays(new.context.cost, list(maps.values()), widths[place], factors[place], len(parts)):
        return None
    start = sum(widths[:place])
    new.also = dict(zip(maps, _moved(new, maps, parts, place, slice(start, start + widths[place]))))
    return new.also.pop(node)


def _movable(node: Node, first: Node) -> Affine | None:
    user = node.output.sole_user
    awaits_fold = user is not None and user.op in POINTWISE_OPS and any(tensor.is_constant for tensor in user.inputs)
    if node.op != "Conv" or node.graph is not first.graph or node.rank < first.rank or awaits_fold:
        return None
    try:
        path = lift(node, 1)
    except Refusal:
        return None
    return path.affine if path and path.affine.is_pointwise and path.affine.groups == 1 else None


def _pays(prices: CostModel, maps: Sequence[Affine], moved: int, factor: float, parts: int) -> bool:
    whole = stack(maps)
    coarse, fine = replace(whole, channels_in=moved), replace(whole, channels_in=whole.channels_in - moved)
    before = sum((each.cost for each in maps), Cost.copy(coarse.elements_in))
    after = (coarse.cost + Cost.copy(whole.elements_out * (len(maps) > 1))).over(1 / factor)
    after += Cost.copy(whole.elements_out)
    if parts > 1:
        before += Cost.copy(whole.elements_in)
        after += sum((replace(each, channels_in=fine.channels_in).cost for each in maps), Cost())
        after += Cost.elementwise(whole.elements_out, operands=2) + Cost.copy(fine.elements_in * (parts > 2))
    return prices.pays(after, before)


def _moved(new: Draft, maps: dict[Node, Affine], parts: Sequence[Tensor], place: int, columns: slice) -> list[Tensor]:
    """The readers share one convolution of the small tensor, and each keeps its own of the other parts."""
    resize, others = parts[place].producer, [*parts[:place], *parts[place + 1 :]]
    assert resize is not None

    def conv(x: Tensor, weight: np.ndarray, bias: np.ndarray | None = None, name: str = "") -> Tensor:
        return new.op("Conv", x, new.weight(weight, x.dtype), bias, name=name, kernel_shape=list(weight.shape[2:]))

    whole = stack(list(maps.values()))
    coarse = conv(resize.inputs[0], whole.weight()[:, columns], whole.bias if whole.bias.any() else None)
    pieces = new.split(coarse, [each.channels_out for each in maps.values()])
    enlarged = [repeated_like(new, resize, piece) for piece in pieces]
    if not others:
        return enlarged
    rest = others[0] if len(others) == 1 else new.op("Concat", *others, axis=1)
    fine = [conv(rest, np.delete(each.weight(), columns, 1), name=node.name) for node, each in maps.items()]
    return [new.op("Add", *pair) for pair in zip(fine, enlarged)]
