"""Decide which predictions answer for which object, in the manner of YOLOv7's SimOTA."""

from dataclasses import dataclass

import torch
from anchors import ANCHORS_PER_LEVEL, STRIDES
from batches import Targets
from boxes import EPSILON, iou
from slots import Slots
from torch import Tensor, nn

CELL_STEPS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))
ANCHOR_RATIO_LIMIT = 4.0  # (2σ)² cannot stretch an anchor further
TOP_IOUS = 10
BOX_COST_WEIGHT = 3.0


@dataclass(frozen=True)
class Matches:
    """Pairs of a row of the targets and a slot in that target's image. No slot of an image appears twice."""

    target: Tensor
    slot: Tensor


@torch.no_grad()
def assign(lead: Tensor, targets: Targets, slots: Slots, five_cells: bool) -> Matches:
    """Match by the lead heads' predictions [batch, slots, 5 + classes], whichever heads will learn from it."""
    slot, eligible = _candidates(targets, slots, five_cells)
    raw = lead[targets.image[:, None], slot]
    overlap = iou(slots.decode(raw, slot), targets.box[:, None]) * eligible
    cost = _class_cost(raw, targets.label) - BOX_COST_WEIGHT * (overlap + EPSILON).log()
    cost = cost.masked_fill(~eligible, torch.inf)

    # An object that is already predicted well in many places gets more of them.
    quota = overlap.topk(TOP_IOUS, dim=1).values.sum(dim=1, keepdim=True).floor().clamp(min=1)
    rank = cost.argsort(dim=1).argsort(dim=1)
    target, candidate = torch.nonzero(eligible & (rank < quota), as_tuple=True)
    claimed = slot[target, candidate]
    kept = _cheapest_claims(targets.image[target] * slots.count + claimed, cost[target, candidate])
    return Matches(target[kept], claimed[kept])


def _candidates(targets: Targets, slots: Slots, five_cells: bool) -> tuple[Tensor, Tensor]:
    """Return slots [objects, levels * cells * anchors] around each object, and which of them are eligible."""
    device = targets.box.device
    # The axes are object, level, cell, anchor, and x or y.
    level = torch.arange(len(STRIDES), device=device).view(1, -1, 1, 1)
    step = torch.tensor(CELL_STEPS, device=device).view(1, 1, -1, 1, 2)
    anchor = torch.arange(ANCHORS_PER_LEVEL, device=device).view(1, 1, 1, -1)
    centre, size = targets.box[:, None, None, None].split(2, dim=-1)

    position = centre / slots.strides[level][..., None]
    cell = position.floor().long() + step
    eligible = ((cell >= 0) & (cell < slots.cells_across[level][..., None])).all(dim=-1)
    if not five_cells:
        # Keep the object's own cell and the two neighbours that its centre leans towards.
        leaning = torch.where(position.frac() < 0.5, -1, 1)
        eligible &= ((step == 0) | (step == leaning)).all(dim=-1)
    ratio = size / slots.anchors[level, anchor]
    eligible = eligible & (torch.maximum(ratio, 1 / ratio) < ANCHOR_RATIO_LIMIT).all(dim=-1)
    return torch.where(eligible, slots.number(level, cell, anchor), 0).flatten(1), eligible.flatten(1)


def _class_cost(raw: Tensor, labels: Tensor) -> Tensor:
    score = (raw[..., 4:5].sigmoid() * raw[..., 5:].sigmoid()).sqrt()
    wanted = nn.functional.one_hot(labels, score.shape[-1]).float()[:, None].expand_as(score)
    return nn.functional.binary_cross_entropy(score, wanted, reduction="none").sum(dim=-1)


def _cheapest_claims(claimed: Tensor, cost: Tensor) -> Tensor:
    """Return, for each distinct value of `claimed`, the index of its cheapest claim."""
    order = cost.argsort()
    order = order[claimed[order].argsort(stable=True)]
    first_of_its_value = torch.ones_like(order, dtype=torch.bool)
    first_of_its_value[1:] = claimed[order].diff() != 0
    return order[first_of_its_value]
