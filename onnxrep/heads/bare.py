"""A head that was exported without its decoder, so that the user must supply the anchors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import log2
from typing import Any, NamedTuple

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Tensor
from onnxrep.heads.anchored import ANCHOR_FIELDS, Anchored, Exponential, Squared
from onnxrep.heads.distribution import USUAL_BINS, Distribution
from onnxrep.heads.head import Head, Level
from onnxrep.heads.match import Size

_BOX_CHANNELS = (4 * USUAL_BINS, 4 * (USUAL_BINS + 1), 4)  # of YOLOv8, of YOLOv6, and of plain distances


class Anchors(NamedTuple):
    pairs: np.ndarray
    form: type[Anchored] | None

    @staticmethod
    def stated(given: Sequence[float] | str) -> Anchors:
        """Numbers as a model's YAML or darknet's cfg lists them, after an optional `exp:`."""
        is_exponential = False
        numbers: Any = given
        if isinstance(given, str):
            text, is_exponential = re.subn(r"(?i)^\s*exp(?:onential)?\s*:", "", given)  # type: ignore[assignment]
            numbers = re.sub(r"[][(),;]", " ", text).split()
        try:
            pairs: np.ndarray = np.array(numbers, float).reshape(-1, 2)
        except (ValueError, TypeError):
            pairs = np.empty(0)
        if not pairs.size or not (np.isfinite(pairs) & (pairs > 0)).all():
            raise OnnxrepError("--anchors takes pairs of a width and a height in pixels, such as 10,13,16,30,33,23")
        return Anchors(pairs, Exponential if is_exponential else None)

    def require_same(self, head: Head) -> None:
        if not head.levels[0].anchors:
            raise OnnxrepError("--anchors does not apply: this head is anchor-free")
        own = np.concatenate([level.anchors for level in head.levels])
        if (
            own.shape != self.pairs.shape
            or not np.allclose(own, self.pairs, 0.01)
            or self.form not in (None, type(head))
        ):
            listed = ",".join(f"{size:g}" for size in own.ravel())
            raise OnnxrepError(f"--anchors differs from the model's own, which are {listed} in the {head.form} form")


def by_stride(maps: Sequence[Tensor], size: Size) -> dict[int, list[Tensor]]:
    """Finest first. A stride that does not divide the input is taken to be a power of two."""
    levels: dict[int, list[Tensor]] = {}
    for tensor in maps:
        ratio = size[0] / _shape(tensor)[3]
        levels.setdefault(int(ratio) if ratio.is_integer() else 2 ** round(log2(ratio)), []).append(tensor)
    return dict(sorted(levels.items()))


def channels_of(levels: dict[int, list[Tensor]]) -> tuple[int, ...]:
    """Of each level's maps, or nothing if the levels are not alike."""
    kinds = {tuple(_shape(tensor)[1] for tensor in maps) for maps in levels.values()}
    return kinds.pop() if len(kinds) == 1 else ()


def anchor_free_head(levels: dict[int, list[Tensor]]) -> Head | None:
    """A map of distances and one of classes at each level."""
    channels = channels_of(levels)
    boxes = next((channels.index(count) for count in _BOX_CHANNELS if count in channels), None)
    if len(channels) != 2 or boxes is None:
        return None
    found = tuple(Level((maps[boxes].name, maps[1 - boxes].name), stride) for stride, maps in levels.items())
    return Distribution(found, channels[1 - boxes], channels[boxes] // 4)


def anchored_head(levels: dict[int, list[Tensor]], anchors: Anchors) -> Head:
    (channels,) = channels_of(levels)
    each, spare = divmod(len(anchors.pairs), len(levels))
    if spare or channels % each or channels // each <= ANCHOR_FIELDS or not _is_split_into(levels, each):
        raise OnnxrepError(
            f"--anchors gives {len(anchors.pairs)} pairs, which do not fit {len(levels)} levels of {channels} "
            "channels, each anchors x (5 + classes)"
        )
    form = anchors.form or Squared
    found = tuple(
        Level((tensor.name,), stride, tuple(map(tuple, pairs)), form.usual_reach)
        for (stride, (tensor,)), pairs in zip(levels.items(), anchors.pairs.reshape(-1, each, 2).tolist())
    )
    return form(found, channels // each - ANCHOR_FIELDS)


def _is_split_into(levels: dict[int, list[Tensor]], anchors: int) -> bool:
    """False if the graph itself reshapes a map to another number of anchors."""
    splits = (
        _shape(user.output)[1]
        for (tensor,) in levels.values()
        for user in tensor.users
        if user.op == "Reshape" and user.output.rank == 5
    )
    return all(count == anchors for count in splits)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape  # type: ignore[return-value]
