"""What distillation lowers: the drift, weighted in a detection head toward what decides the boxes."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from onnxrep.heads import Head, Level

BACKGROUND = 0.02  # the weight of an empty cell, beside 1 for a sure object
SATURATED = 0.1  # the weight of a logit far out on its sigmoid, beside 1 for one at the middle
Tensors = Mapping[str, Tensor]


def objective(actual: Tensors, expected: Tensors, variances: Mapping[str, float], head: Head | None) -> Tensor:
    """The root keeps the gradient's size as the error falls, and keeps one odd batch from dominating."""
    in_head = head.outputs if head else []
    terms = [
        (actual[name].float() - expected[name]).square().mean() / variance
        for name, variance in variances.items()
        if name not in in_head
    ]
    if head:
        errors, weights = zip(*(_level_error(head, level, actual, expected, variances) for level in head.levels))
        terms.append(torch.stack(errors).sum() / torch.stack(weights).sum())
    return (torch.stack(terms).mean() + 1e-12).sqrt()


def _level_error(
    head: Head, level: Level, actual: Tensors, expected: Tensors, variances: Mapping[str, float]
) -> tuple[Tensor, Tensor]:
    """The weighted square error and the weights' sum. A cell counts if either network sees an object in it."""
    given, wanted = (
        torch.cat([maps[name].float() for name in level.outputs], 1).unflatten(1, (len(level.anchors) or 1, -1))
        for maps in (actual, expected)
    )
    chances = torch.stack([given.detach(), wanted]).sigmoid()
    scores = chances[:, :, :, head.gate_fields]
    cells = (scores.amax((0, 3)).unsqueeze(2) + BACKGROUND).expand_as(wanted)
    slopes = 4 * chances.mean(0) * (1 - chances.mean(0)) + SATURATED
    slopes[:, :, torch.tensor(~head.bounded_fields)] = 1
    variance = max(variances[name] for name in level.outputs)
    return ((given - wanted).square() * slopes * cells).sum() / variance, cells.sum()
