"""The layers that the backbone and the neck are made of."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Activation = Callable[[], nn.Module]


class Convolution(nn.Conv2d):
    def forward(self, features: Tensor) -> Tensor:
        # On the CPU, torch 2.14 corrupts memory in the backward pass of a narrow, strided, channels-last 1x1
        # convolution. Skipping the pixels first gives the same result, and exports keep the plain form.
        if self.training and self.kernel_size == (1, 1) and self.stride != (1, 1):
            return nn.functional.conv2d(features[..., :: self.stride[0], :: self.stride[1]], self.weight, self.bias)
        return super().forward(features)


class ConvNorm(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = Convolution(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)


class ConvNormAct(ConvNorm):
    def __init__(self, inputs: int, outputs: int, kernel: int, activation: Activation, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride)
        self.act = activation()


class RepVGGBlock(nn.Module):
    """A 3x3 and a 1x1 branch, and an identity branch where the block keeps its input's shape."""

    def __init__(self, inputs: int, outputs: int, activation: Activation, stride: int = 1) -> None:
        super().__init__()
        self.dense = ConvNorm(inputs, outputs, 3, stride)
        self.pointwise = ConvNorm(inputs, outputs, 1, stride)
        self.identity = nn.BatchNorm2d(inputs) if inputs == outputs and stride == 1 else None
        self.act = activation()

    def forward(self, features: Tensor) -> Tensor:
        total = self.dense(features) + self.pointwise(features)
        if self.identity is not None:
            total = total + self.identity(features)
        return self.act(total)


def repvgg_stage(inputs: int, outputs: int, depth: int, activation: Activation) -> nn.Sequential:
    """A stride-2 two-branch block, then `depth` three-branch blocks."""
    return nn.Sequential(
        RepVGGBlock(inputs, outputs, activation, stride=2),
        *(RepVGGBlock(outputs, outputs, activation) for _ in range(depth)),
    )


class CrossStageBlock(nn.Module):
    """YOLOv5's C3 as the small model's neck has it: one bottleneck, without a shortcut."""

    def __init__(self, inputs: int, outputs: int, activation: Activation) -> None:
        super().__init__()
        half = outputs // 2
        self.deep = nn.Sequential(
            ConvNormAct(inputs, half, 1, activation),
            ConvNormAct(half, half, 1, activation),
            ConvNormAct(half, half, 3, activation),
        )
        self.bypass = ConvNormAct(inputs, half, 1, activation)
        self.mix = ConvNormAct(2 * half, outputs, 1, activation)

    def forward(self, features: Tensor) -> Tensor:
        return self.mix(torch.cat([self.deep(features), self.bypass(features)], dim=1))
