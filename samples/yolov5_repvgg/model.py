"""YOLOv5s6's neck and four heads on a RepVGG backbone, with auxiliary heads for training."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from anchors import ANCHORS_PER_LEVEL, STRIDES
from blocks import Activation, ConvNormAct, CrossStageBlock, repvgg_stage
from torch import Tensor, nn

ACTIVATIONS: dict[str, Activation] = {"silu": nn.SiLU, "relu": nn.ReLU, "leaky-relu": partial(nn.LeakyReLU, 0.1)}
FULL_WIDTH_CHANNELS = (32, 64, 128, 256, 384, 512)  # YOLOv5s6's, at strides 2 to 64
STAGE_DEPTHS = (0, 2, 2, 3, 2, 2)
OBJECT_PRIOR = 0.01


class Neck(nn.Module):
    """A top-down pass, then a bottom-up one. Levels are listed finest first."""

    def __init__(self, channels: Sequence[int], activation: Activation) -> None:
        super().__init__()
        pairs = list(pairwise(channels))
        self.upsample = nn.Upsample(scale_factor=2.0, mode="nearest")
        self.lateral = nn.ModuleList(ConvNormAct(coarse, fine, 1, activation) for fine, coarse in pairs)
        self.top_down = nn.ModuleList(CrossStageBlock(2 * fine, fine, activation) for fine, _ in pairs)
        self.downsample = nn.ModuleList(ConvNormAct(fine, fine, 3, activation, stride=2) for fine, _ in pairs)
        self.bottom_up = nn.ModuleList(CrossStageBlock(2 * fine, coarse, activation) for fine, coarse in pairs)

    def forward(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the features after both passes, and those after the first alone."""
        halfway, laterals = [levels[-1]], []
        for level in reversed(range(len(self.lateral))):
            laterals.insert(0, self.lateral[level](halfway[0]))
            halfway.insert(0, self.top_down[level](torch.cat([self.upsample(laterals[0]), levels[level]], dim=1)))
        final = [halfway[0]]
        for downsample, bottom_up, lateral in zip(self.downsample, self.bottom_up, laterals, strict=True):
            final.append(bottom_up(torch.cat([downsample(final[-1]), lateral], dim=1)))
        return final, halfway


class Detector(nn.Module):
    def __init__(self, classes: int, anchors: Tensor, width: float = 1.0, activation_name: str = "silu") -> None:
        super().__init__()
        activation = ACTIVATIONS[activation_name]
        channels = [8 * math.ceil(full * width / 8) for full in FULL_WIDTH_CHANNELS]
        head_channels = channels[-len(STRIDES) :]
        self.anchors = anchors
        self.backbone = nn.ModuleList(
            repvgg_stage(inputs, outputs, depth, activation)
            for (inputs, outputs), depth in zip(pairwise([3, *channels]), STAGE_DEPTHS, strict=True)
        )
        self.neck = Neck(head_channels, activation)
        self.lead_heads = nn.ModuleList(_head(inputs, classes) for inputs in head_channels)
        self.auxiliary_heads = nn.ModuleList(
            nn.Sequential(ConvNormAct(inputs, inputs, 3, activation), _head(inputs, classes))
            for inputs in head_channels
        )

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the lead and the auxiliary heads' raw maps, each [batch, anchors * (5 + classes), rows, columns]."""
        features = [images]
        for stage in self.backbone:
            features.append(stage(features[-1]))
        final, halfway = self.neck(features[-len(STRIDES) :])
        lead = [head(level) for head, level in zip(self.lead_heads, final, strict=True)]
        auxiliary = [head(level) for head, level in zip(self.auxiliary_heads, halfway, strict=True)]
        return lead, auxiliary


def _head(inputs: int, classes: int) -> nn.Conv2d:
    head = nn.Conv2d(inputs, ANCHORS_PER_LEVEL * (5 + classes), 1)
    # Starting at the priors keeps the many empty cells from swamping the first steps.
    with torch.no_grad():
        bias = head.bias.view(ANCHORS_PER_LEVEL, -1)
        bias[:, 4] += math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))
        bias[:, 5:] -= math.log(classes)
    return head
