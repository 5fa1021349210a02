"""Overlap between boxes given as [..., 4]: centre x, centre y, width, height."""

import math

import torch
from torch import Tensor

EPSILON = 1e-7


def iou(first: Tensor, second: Tensor) -> Tensor:
    (first_low, first_high), (second_low, second_high) = _corners(first), _corners(second)
    shared = _area((torch.minimum(first_high, second_high) - torch.maximum(first_low, second_low)).clamp(min=0))
    return shared / (_area(first[..., 2:]) + _area(second[..., 2:]) - shared + EPSILON)


def complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU less penalties for distance and for shape, which still give a gradient when the boxes are apart."""
    (first_low, first_high), (second_low, second_high) = _corners(first), _corners(second)
    enclosure = torch.maximum(first_high, second_high) - torch.minimum(first_low, second_low)
    distance = (first[..., :2] - second[..., :2]).square().sum(-1) / (enclosure.square().sum(-1) + EPSILON)
    shape = ((_slope(first) - _slope(second)) * 2 / math.pi).square()
    overlap = iou(first, second)
    shape_weight = (shape / (1 - overlap + shape + EPSILON)).detach()
    return overlap - distance - shape_weight * shape


def _corners(box: Tensor) -> tuple[Tensor, Tensor]:
    return box[..., :2] - box[..., 2:] / 2, box[..., :2] + box[..., 2:] / 2


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _slope(box: Tensor) -> Tensor:
    return torch.atan(box[..., 2] / (box[..., 3] + EPSILON))
