"""Export Ultralytics' YOLOv5s6, untrained, to count it beside the full-width detector. Needs `ultralytics`."""

import argparse
from pathlib import Path

import torch
from anchors import ANCHORS_PER_LEVEL, default_anchors
from export import export_detector, randomize_norms
from torch import Tensor, nn
from training_graph import write_training_graph
from ultralytics.nn.tasks import DetectionModel

CLASS_NAMES = [f"class{label}" for label in range(80)]
SIZE = 640


class AnchorHead(nn.Module):
    """YOLOv5's own head, one 1x1 convolution a level, in the form that `export_detector` takes."""

    def __init__(self, network: DetectionModel) -> None:
        super().__init__()
        anchor_free = network.model[-1]
        outputs = ANCHORS_PER_LEVEL * (5 + len(CLASS_NAMES))
        self.heads = nn.ModuleList(nn.Conv2d(level[0].conv.in_channels, outputs, 1) for level in anchor_free.cv2)
        network.model[-1] = nn.Identity()
        network.model[-1].f, network.model[-1].i = anchor_free.f, anchor_free.i  # which layers it reads; its own index
        self.network, self.anchors = network, default_anchors()

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        maps = [head(level) for head, level in zip(self.heads, self.network(images), strict=True)]
        return maps, maps  # the second stands in for auxiliary heads, and goes when the head is cut


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where yolov5s6.onnx and yolov5s6u.onnx go")
    folder = parser.parse_args().folder

    torch.manual_seed(0)
    network = DetectionModel("yolov5s-p6.yaml", verbose=False)
    randomize_norms(network)
    network.model[-1].export, network.model[-1].format = True, "onnx"
    write_training_graph(network, torch.zeros(1, 3, SIZE, SIZE), folder / "yolov5s6u.onnx", ["detections"], CLASS_NAMES)
    export_detector(AnchorHead(network), SIZE, CLASS_NAMES, folder / "yolov5s6.onnx")


if __name__ == "__main__":
    main()
