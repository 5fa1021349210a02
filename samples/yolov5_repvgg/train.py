"""Train YOLOv5-RepVGG on COCO-format data, or on scenes built from Fashion-MNIST, and export its training graph."""

import argparse
import math
import time
from pathlib import Path

import torch
from anchors import fit_anchors
from batches import Examples, load_batch
from coco import CocoImages
from export import export_detector
from fashion_mnist import DEBIAN_FOLDER
from loss import detection_loss
from model import Detector
from options import add_model_options, positive_integer
from precision import mixed_precision
from scenes import Scenes
from slots import Slots
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

LEARNING_RATE = 0.01
FINAL_RATE_FRACTION = 0.1
WARM_UP_FRACTION = 0.03
MOMENTUM = 0.937
WEIGHT_DECAY = 5e-4
GRADIENT_NORM_LIMIT = 10.0
AVERAGED_FRACTION = 0.1
AVERAGE_DECAY = 0.995
ANCHOR_FITTING_IMAGES = 1000
STEPS_PER_REPORT = 200


def rate_fraction(step: int, steps: int) -> float:
    """A short linear warm-up, then a cosine down to a tenth."""
    warm_up = min(1.0, (step + 1) / (WARM_UP_FRACTION * steps))
    cosine = (1 + math.cos(math.pi * step / steps)) / 2
    return warm_up * (FINAL_RATE_FRACTION + (1 - FINAL_RATE_FRACTION) * cosine)


def make_optimizer(model: nn.Module) -> torch.optim.SGD:
    kernels = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    scales_and_biases = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": kernels, "weight_decay": WEIGHT_DECAY}, {"params": scales_and_biases}]
    return torch.optim.SGD(groups, LEARNING_RATE, momentum=MOMENTUM, nesterov=True, fused=True)


def train(detector: Detector, examples: Examples, size: int, steps: int, batch: int, device: torch.device) -> Detector:
    """Return a moving average of the weights over the last steps, which smooths out the final rate's noise."""
    detector.to(device, memory_format=torch.channels_last).train()
    slots = Slots(detector.anchors.to(device), size)
    optimizer = make_optimizer(detector)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_fraction(step, steps))
    average = AveragedModel(detector, multi_avg_fn=get_ema_multi_avg_fn(AVERAGE_DECAY), use_buffers=True)
    started, losses = time.perf_counter(), []
    for step in range(1, steps + 1):
        images, targets = load_batch(examples, range((step - 1) * batch, step * batch), device)
        with mixed_precision(device):
            lead, auxiliary = detector(images)
        loss = detection_loss(lead, auxiliary, targets, slots)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(detector.parameters(), GRADIENT_NORM_LIMIT, foreach=True)
        optimizer.step()
        schedule.step()
        if step > (1 - AVERAGED_FRACTION) * steps:
            average.update_parameters(detector)
        losses.append(loss.item())
        if step % STEPS_PER_REPORT == 0 or step == steps:
            seconds = time.perf_counter() - started
            print(f"step {step}/{steps}  loss {sum(losses) / len(losses):.3f}  {seconds:.0f} s", flush=True)
            losses.clear()
    return average.module


def sample_box_sizes(examples: Examples) -> Tensor:
    objects = torch.cat([torch.from_numpy(examples.example(index)[1]) for index in range(ANCHOR_FITTING_IMAGES)])
    if not len(objects):
        raise ValueError(f"no usable boxes in {ANCHOR_FITTING_IMAGES} training images")
    return objects[:, 3:] - objects[:, 1:3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--data", type=Path, help="a COCO JSON file, or a folder that holds annotations.json")
    parser.add_argument("--images", type=Path, help="the folder of --data's images (default: beside the JSON file)")
    parser.add_argument("--fashion-mnist", type=Path, default=DEBIAN_FOLDER, metavar="FOLDER")
    parser.add_argument("--steps", type=positive_integer, default=6000)
    parser.add_argument("--batch", type=positive_integer, default=32)
    parser.add_argument("--device", type=torch.device, default="cpu")
    add_model_options(parser, width=0.2, size=128)
    options = parser.parse_args()

    try:
        if options.data:
            examples = CocoImages(options.data, options.size, options.seed, options.images)
        else:
            examples = Scenes("train", options.size, options.seed, options.fashion_mnist)
        anchors = fit_anchors(sample_box_sizes(examples))
        options.output.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the training
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"anchors {anchors.int().tolist()}", flush=True)

    torch.manual_seed(options.seed)
    detector = Detector(len(examples.class_names), anchors, options.width, options.activation)
    trained = train(detector, examples, options.size, options.steps, options.batch, options.device)
    export_detector(trained, options.size, examples.class_names, options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
