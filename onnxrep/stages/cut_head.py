"""Ending a detector at its last convolutions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxrep.graph import Model
from onnxrep.heads.find import UNKNOWN_FORM, Found, find_head
from onnxrep.heads.head import Head, class_names
from onnxrep.rewrite.driver import Driver


def cut_head(model: Model, anchors: Sequence[float] | str | None = None, family: str | None = None) -> None:
    """Drop the decoder and any auxiliary head, and record how to decode what is left."""
    found = find_head(model, anchors, family)
    if "head" not in model.record:
        cut_at(model, found)


def cut_at(model: Model, found: Found) -> None:
    tensors = model.graph.tensors() | {tensor.name: tensor for tensor in model.graph.outputs}
    Driver(model).end_at([tensors[name] for name in (*found.maps, *found.others)])
    if found.auxiliary:
        model.notes.append(f"Dropped the auxiliary head's outputs: {', '.join(found.auxiliary)}.")
    if others := [name for name in found.others if not found.head or name not in found.head.prototypes]:
        model.warnings.append(f"these outputs stay, but are no part of the recorded head: {', '.join(others)}")
    if found.head is None:
        model.warnings.append(f"how to decode the head is not recorded, because {UNKNOWN_FORM}")
        return
    model.record["head"] = found.head.to_record()
    model.notes.append(f"Cut the head: {found.head}. {found.evidence}")
    model.warnings += filter(None, (found.doubt, *_doubts(model, found.head, is_bare=found.wiring is not None)))


def _doubts(model: Model, head: Head, is_bare: bool) -> list[str]:
    doubts = []
    if "names" in model.metadata and not head.names:
        count = len(class_names(model))
        doubts.append(f"class names are not recorded: the metadata lists {count}, and the head has {head.classes}")
    areas = [np.prod(level.anchors, axis=1).mean() for level in head.levels if level.anchors]
    if is_bare and areas != sorted(areas):
        doubts.append("a coarser level got smaller anchors than a finer one; --anchors lists the finest level first")
    return doubts
