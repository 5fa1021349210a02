"""Number every prediction of an image. A slot is one anchor in one cell of one level."""

from collections.abc import Sequence

import torch
from anchors import ANCHORS_PER_LEVEL, STRIDES
from torch import Tensor


class Slots:
    """Slots run by level, then row, column and anchor."""

    def __init__(self, anchors: Tensor, image_size: int) -> None:
        self.anchors = anchors
        self.strides = torch.tensor(STRIDES, device=anchors.device)
        self.cells_across = image_size // self.strides
        per_level = self.cells_across.square() * ANCHORS_PER_LEVEL
        self.level_start = per_level.cumsum(0) - per_level
        self.count = int(per_level.sum())

    def number(self, level: Tensor, cell: Tensor, anchor: Tensor) -> Tensor:
        """`cell` is [..., 2]: column, row."""
        cell_number = cell[..., 1] * self.cells_across[level] + cell[..., 0]
        return self.level_start[level] + cell_number * ANCHORS_PER_LEVEL + anchor

    def decode(self, raw: Tensor, slot: Tensor) -> Tensor:
        """Turn the raw predictions [..., 4 or more] made in these slots into boxes in pixels."""
        level = torch.bucketize(slot, self.level_start, right=True) - 1
        within_level = slot - self.level_start[level]
        cell_number, anchor = within_level // ANCHORS_PER_LEVEL, within_level % ANCHORS_PER_LEVEL
        cell = torch.stack([cell_number % self.cells_across[level], cell_number // self.cells_across[level]], dim=-1)
        doubled = 2 * raw[..., :4].sigmoid()
        centre = (doubled[..., :2] - 0.5 + cell) * self.strides[level][..., None]
        return torch.cat([centre, doubled[..., 2:].square() * self.anchors[level, anchor]], dim=-1)


def by_slot(maps: Sequence[Tensor]) -> Tensor:
    """Gather the heads' raw maps as float32 [batch, slots, 5 + classes]."""
    batch, channels = maps[0].shape[:2]
    levels = [level.permute(0, 2, 3, 1).reshape(batch, -1, channels // ANCHORS_PER_LEVEL) for level in maps]
    return torch.cat(levels, dim=1).float()
