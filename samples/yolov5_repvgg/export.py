"""Export the detector's training graph. As a script, export an untrained one, to count or time it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from anchors import ANCHORS_PER_LEVEL, STRIDES, default_anchors
from model import Detector
from options import add_model_options, positive_integer
from torch import Tensor, nn
from training_graph import write_training_graph


class LevelDecoder(nn.Module):
    """One head's map as boxes, with the operators that YOLOv5 exports use and converters therefore expect."""

    def __init__(self, anchors: Tensor, stride: int, image_size: int, classes: int) -> None:
        super().__init__()
        self.stride, self.cells, self.classes = float(stride), image_size // stride, classes
        steps = torch.arange(self.cells) - 0.5
        shape = (1, ANCHORS_PER_LEVEL, self.cells, self.cells, 2)
        # Plain attributes export as constants, so that counters do not take them for parameters.
        self.grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1).expand(shape).contiguous()
        self.anchor_grid = anchors.cpu().view(1, -1, 1, 1, 2).expand(shape).contiguous()

    def forward(self, raw: Tensor) -> Tensor:
        planar = raw.view(1, ANCHORS_PER_LEVEL, 5 + self.classes, self.cells, self.cells)
        offset, scale, scores = planar.permute(0, 1, 3, 4, 2).sigmoid().split([2, 2, 1 + self.classes], dim=4)
        centre = (offset * 2.0 + self.grid) * self.stride
        size = (scale * 2.0) ** 2.0 * self.anchor_grid
        return torch.cat([centre, size, scores], dim=4).view(1, ANCHORS_PER_LEVEL * self.cells**2, 5 + self.classes)


class DecodedDetector(nn.Module):
    def __init__(self, detector: Detector, image_size: int, classes: int) -> None:
        super().__init__()
        self.detector = detector
        self.decoders = nn.ModuleList(
            LevelDecoder(anchors, stride, image_size, classes)
            for anchors, stride in zip(detector.anchors, STRIDES, strict=True)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        lead, auxiliary = self.detector(images)
        levels = [decoder(raw) for decoder, raw in zip(self.decoders, lead, strict=True)]
        return torch.cat(levels, dim=1), *auxiliary


def export_detector(detector: Detector, image_size: int, class_names: Sequence[str], path: Path) -> None:
    outputs = ["detections", *(f"aux{level}" for level in range(len(STRIDES)))]
    decoded = DecodedDetector(detector, image_size, len(class_names))
    write_training_graph(decoded, torch.zeros(1, 3, image_size, image_size), path, outputs, class_names)


@torch.no_grad()
def randomize_norms(detector: Detector) -> None:
    """Make each BatchNorm distinct: the exporter stores equal tensors once, which would hide parameters."""
    for norm in detector.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(0.8, 1.2)
            norm.bias.normal_(std=0.1)
            norm.momentum = None
    # One pass sets the statistics, so that activations keep a realistic scale through the depth.
    detector.train()(torch.rand(4, 3, 256, 256))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--classes", type=positive_integer, default=80)
    add_model_options(parser, width=1.0, size=640)
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    detector = Detector(options.classes, default_anchors(), options.width, options.activation)
    randomize_norms(detector)
    export_detector(detector, options.size, [f"class{label}" for label in range(options.classes)], options.output)


if __name__ == "__main__":
    main()
