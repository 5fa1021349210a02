"""The box, objectness and class losses of the lead and the auxiliary heads."""

from collections.abc import Sequence

import torch
from assign import Matches, assign
from batches import Targets
from boxes import complete_iou
from slots import Slots, by_slot
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

BOX_WEIGHT = 5.0
AUXILIARY_WEIGHT = 0.25


def detection_loss(
    lead_maps: Sequence[Tensor], auxiliary_maps: Sequence[Tensor], targets: Targets, slots: Slots
) -> Tensor:
    lead, auxiliary = by_slot(lead_maps), by_slot(auxiliary_maps)
    lead_loss = _head_loss(lead, assign(lead, targets, slots, five_cells=False), targets, slots)
    auxiliary_loss = _head_loss(auxiliary, assign(lead, targets, slots, five_cells=True), targets, slots)
    return lead_loss + AUXILIARY_WEIGHT * auxiliary_loss


def _head_loss(predictions: Tensor, matches: Matches, targets: Targets, slots: Slots) -> Tensor:
    image = targets.image[matches.target]
    raw = predictions[image, matches.slot]
    fit = complete_iou(slots.decode(raw, matches.slot), targets.box[matches.target])

    # Objectness learns the box's quality, so that the best of several overlapping boxes survives NMS.
    wanted_objectness = torch.zeros(predictions.shape[:2], device=predictions.device)
    wanted_objectness[image, matches.slot] = fit.detach().clamp(min=0)
    wanted_class = one_hot(targets.label[matches.target], raw.shape[-1] - 5).float()
    total = (
        BOX_WEIGHT * (1 - fit).sum()
        + binary_cross_entropy_with_logits(predictions[..., 4], wanted_objectness, reduction="sum")
        + binary_cross_entropy_with_logits(raw[:, 5:], wanted_class, reduction="sum")
    )
    # Dividing by the matches, not the slots, keeps the weights right at any image size and number of classes.
    return total / max(len(raw), len(predictions))
