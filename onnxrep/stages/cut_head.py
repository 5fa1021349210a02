"""Ending a detector at its last convolutions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxrep.graph import Model
from onnxrep.heads.find import Found, find_head
from onnxrep.heads.head import Head, class_names
from onnxrep.rewrite.driver import Driver


def cut_head(model: Model, anchors: Sequence[float] | str | None = None) -> None:
    """Drop the decoder and any auxiliary head, and record how to decode what is left."""
    found = find_head(model, anchors)
    if "head" not in model.record:
        cut_at(model, found)


def cut_at(model: Model, found: Found) -> None:
    tensors = model.graph.tensors() | {tensor.name: tensor for tensor in model.graph.outputs}
    Driver(model).end_at([tensors[name] for name in (*found.maps, *found.others)])
    if found.auxiliary:
        model.notes.append(f"Dropped the auxiliary head's outputs: {', '.join(found.auxiliary)}.")
    if found.others:
        model.warnings.append(f"these outputs stay, but are no part of the recorded head: {', '.join(found.others)}")
    if found.head is None:
        model.warnings.append("the head was exported bare, so how to decode it is not recorded; pass --anchors")
        return
    model.record["head"] = found.head.to_record()
    model.notes.append(f"Cut the head: {found.head}. {_evidence(found.head, found.is_bare)}")
    model.warnings += _doubts(model, found.head, found.is_bare)


def _evidence(head: Head, is_bare: bool) -> str:
    if not is_bare:
        return "The recorded decoding matches the graph's own."
    hint = f"; {head.bare_hint}" if head.bare_hint else "."
    return f"It has no decoder to confirm that against{hint}"


def _doubts(model: Model, head: Head, is_bare: bool) -> list[str]:
    doubts = []
    if "names" in model.metadata and not head.names:
        count = len(class_names(model))
        doubts.append(f"class names are not recorded: the metadata lists {count}, and the head has {head.classes}")
    areas = [np.prod(level.anchors, axis=1).mean() for level in head.levels if level.anchors]
    if is_bare and areas != sorted(areas):
        doubts.append("a coarser level got smaller anchors than a finer one; --anchors lists the finest level first")
    return doubts
