"""Choose the anchors: [levels, anchors a level, 2] widths and heights in pixels."""

import torch
from torch import Tensor

STRIDES = (8, 16, 32, 64)
ANCHORS_PER_LEVEL = 3
CLUSTERING_ROUNDS = 30


def default_anchors() -> Tensor:
    """A tall, a square and a wide box of about three cells, for when there is no data to fit."""
    return torch.tensor(STRIDES).view(-1, 1, 1) * torch.tensor([[2.0, 4.0], [3.0, 3.0], [4.0, 2.0]])


def fit_anchors(box_sizes: Tensor) -> Tensor:
    """Cluster the sizes [N, 2] by k-means on their logarithms, since anchors are matched by ratio."""
    count = len(STRIDES) * ANCHORS_PER_LEVEL
    points = box_sizes.log()
    points = points[points.sum(dim=1).argsort()]
    centres = points[((torch.arange(count) + 0.5) / count * len(points)).long()]
    for _ in range(CLUSTERING_ROUNDS):
        nearest = torch.cdist(points, centres).argmin(dim=1)
        for cluster in nearest.unique():
            centres[cluster] = points[nearest == cluster].mean(dim=0)
    smallest_first = centres[centres.sum(dim=1).argsort()]
    return smallest_first.exp().round().clamp(min=1).view(len(STRIDES), ANCHORS_PER_LEVEL, 2)
