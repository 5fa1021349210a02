"""Finding a detection head by its structure. Nothing here edits the model."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model, Tensor, load, snapshot
from onnxrep.heads.anchored import ANCHOR_FIELDS
from onnxrep.heads.bare import Anchors, anchor_free_head, anchored_head, by_stride, channels_of
from onnxrep.heads.head import Head, class_names
from onnxrep.heads.match import Matcher, Size, Table
from onnxrep.heads.tail import MOVES, Tail
from onnxrep.runtime.pixels import image_input

_PROBED_SIDES = (256, 384)  # for a dynamic input; unequal, so that rows cannot pass for columns
_BARE_OPS = MOVES | {"Sigmoid", "ReduceSum"}
_CLASSIFIER_OPS = {"GlobalAveragePool", "AveragePool", "ReduceMean", "Gemm"}


class NoHead(OnnxrepError):
    """The model does not end in a head of a known form."""


@dataclass(frozen=True)
class Found:
    head: Head | None  # None for a bare head whose anchors are unknown
    maps: list[str]
    is_bare: bool = False
    table: Table | None = None  # the graph output that holds all of the head, decoded
    others: list[str] = field(default_factory=list)  # what else the model gives, such as masks
    auxiliary: list[str] = field(default_factory=list)  # the outputs of a second head like this one


def find_head(model: Model, anchors: Sequence[float] | str | None = None) -> Found:
    stated = None if anchors is None else Anchors.stated(anchors)
    if recorded := Head.recorded(model):
        others = [tensor.name for tensor in model.graph.outputs if tensor.name not in recorded.outputs]
        found = Found(recorded, recorded.outputs, others=others)
    else:
        found = _search(model, stated)
        if found.head and len(names := class_names(model)) == found.head.classes:
            found = replace(found, head=replace(found.head, names=names))
    if stated and found.head:
        stated.require_same(found.head)
    return found


def head_tensors(model: Model) -> list[Tensor] | None:
    """The last tensors before any decoding, or None if the model does not end in a detection head."""
    try:
        found = find_head(model)
    except OnnxrepError:
        return None
    tensors = model.graph.tensors()
    return [tensors[name] for name in (*found.maps, *found.others) if name in tensors]


def _search(model: Model, anchors: Anchors | None) -> Found:
    image, channel_axis = image_input(model)
    sides = iter(_PROBED_SIDES)
    shape = [size or (next(sides) if axis else 1) for axis, size in enumerate(image.shape or ())]
    height, width = (size for axis, size in enumerate(shape) if axis not in (0, channel_axis))
    tail = Tail((model if image.size else load(snapshot(model), {image.name: shape})).graph)
    maps = [t for t in tail.maps if t.size and t.shape and t.rank == 4 and (t.shape[3] or 0) < width]
    ops = {node.op for node in tail.nodes}
    if not maps or ops & _CLASSIFIER_OPS and all(tensor.rank == 2 for tensor in tail.graph.outputs):
        raise NoHead("found no detection head: the model does not end in convolutions over a grid of cells")
    if ops <= _BARE_OPS:
        return _bare(tail, maps, (width, height), anchors)
    matches = Matcher(tail, maps, (width, height)).heads() if "Sigmoid" in ops else []
    if not matches:
        fixed = "" if image.size else "if it runs at one size only, pass --input-shape; otherwise "
        ends = shlex.quote(",".join(tensor.name for tensor in tail.maps))
        raise NoHead(
            "found no detection head: what follows the last convolutions is not a YOLO decoder of a known form; "
            f"{fixed}--outputs {ends} ends the graph at them"
        )
    return _decoded(tail, matches)


def _decoded(tail: Tail, matches: list[tuple[Head, Table | None]]) -> Found:
    """Several matches are one head if its levels are decoded one by one."""
    (head, table), outputs = matches[0], tail.graph.outputs
    levels = sorted((level for each, _ in matches for level in each.levels), key=lambda level: level.stride)
    kinds = {(replace(each, levels=()), len(each.levels[0].anchors)) for each, _ in matches}
    if len(kinds) > 1 or len({level.stride for level in levels}) < len(levels):
        listed = ", ".join(repr(tensor.name) for tensor in outputs)
        raise OnnxrepError(f"the model decodes more than one head; keep one with fuse --outputs, of {listed}")
    head = replace(head, levels=tuple(levels))
    own = [tensor for tensor in tail.maps if tensor.name in head.outputs]
    shapes = {tensor.shape for tensor in own}
    others, auxiliary = [], []
    for output in outputs:
        sources = tail.sources.get(output, ())
        if set(sources).intersection(own):
            others += [source.name for source in sources if source not in own]
        elif sources and all(source.shape in shapes for source in sources):
            auxiliary.append(output.name)
        else:
            others.append(output.name)
    is_whole = table and len(matches) == 1 and any(output.name == table.tensor for output in outputs)
    return Found(head, head.outputs, False, table if is_whole else None, list(dict.fromkeys(others)), auxiliary)


def _bare(tail: Tail, maps: list[Tensor], size: Size, anchors: Anchors | None) -> Found:
    levels = by_stride([tensor for tensor in tail.sources_of(tail.graph.outputs) if tensor in maps], size)
    channels = channels_of(levels)
    names = [tensor.name for level in levels.values() for tensor in level]
    others = [output.name for output in tail.graph.outputs if not set(tail.sources.get(output, ())) & set(maps)]
    if len(levels) > 1 and (head := anchor_free_head(levels)):
        return Found(head, head.outputs, True, others=others)
    if len(channels) == 1 and channels[0] > ANCHOR_FIELDS and (anchors or len(levels) > 1):
        return Found(anchored_head(levels, anchors) if anchors else None, names, True, others=others)
    listed = ", ".join(map(repr, names[:12]))
    raise NoHead(
        f"found no single detection head among the last convolutions, {listed}; keep one head's with --outputs"
        + ("" if anchors else ", and pass --anchors if it has any")
    )
