"""Train the two Fashion-MNIST classifiers that the accuracy benchmarks convert.

Writes into FOLDER:
  silu.onnx        20 Conv-BatchNorm-SiLU layers, for the SiLU to ReLU conversion
  repvgg.onnx      a multi-branch RepVGG with ReLU, for INT8 after merging
  calibration.npz  `images`: 2,000 training images, float32 NCHW in 0..1
  test.npz         `images` and `labels`: the whole test split
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

# The sample is a folder of scripts, not an installed package.
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "samples" / "yolov5_repvgg"))

from blocks import Activation, ConvNormAct, RepVGGBlock, repvgg_stage
from fashion_mnist import CLASS_NAMES, DEBIAN_FOLDER, read_split
from precision import mixed_precision
from training_graph import write_training_graph

BATCH = 128
PEAK_LEARNING_RATE = 0.1
CALIBRATION_IMAGES = 2000


def silu_classifier() -> nn.Module:
    layers, inputs = [], 1
    for outputs, depth, stride in ((16, 1, 1), (16, 4, 2), (32, 8, 2), (64, 7, 2)):
        for index in range(depth):
            layers.append(ConvNormAct(inputs, outputs, 3, nn.SiLU, stride if index == 0 else 1))
            inputs = outputs
    return nn.Sequential(*layers, *_pooled_head(inputs))


def repvgg_classifier(activation: Activation = nn.ReLU) -> nn.Module:
    stages, inputs = [], 1
    for outputs, depth in ((16, 2), (32, 4), (64, 3)):
        stages.append(repvgg_stage(inputs, outputs, depth, activation))
        inputs = outputs
    return nn.Sequential(*stages, *_pooled_head(inputs))


def _pooled_head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, len(CLASS_NAMES))]


@dataclass(frozen=True)
class Recipe:
    build: Callable[[], nn.Module]
    epochs: int
    weight_decay: float
    identity_decay: float = 0.0


RECIPES = {
    "silu": Recipe(silu_classifier, epochs=4, weight_decay=5e-4),
    # Strong decay stands in for a long schedule: it starves unused channels within a few thousand steps.
    "repvgg": Recipe(repvgg_classifier, epochs=6, weight_decay=5e-3),
}
REPVGG_VARIANTS = {
    "silu": replace(RECIPES["repvgg"], build=partial(repvgg_classifier, nn.SiLU)),
    "decay-all": replace(RECIPES["repvgg"], identity_decay=RECIPES["repvgg"].weight_decay),
}


def parameter_groups(model: nn.Module, recipe: Recipe) -> list[dict]:
    """The identity branches have a decay of their own, which is none by default.

    This invites the INT8 collapse on purpose: an identity branch that keeps its scale while its input channel dies
    divides by a vanishing variance, and merging puts that quotient in the kernel's centre.
    """
    identities = [block.identity for block in model.modules() if isinstance(block, RepVGGBlock) and block.identity]
    exempt = [parameter for identity in identities for parameter in identity.parameters()]
    exempt_ids = {id(parameter) for parameter in exempt}
    decayed = [parameter for parameter in model.parameters() if id(parameter) not in exempt_ids]
    return [
        {"params": decayed, "weight_decay": recipe.weight_decay},
        {"params": exempt, "weight_decay": recipe.identity_decay},
    ]


def train(recipe: Recipe, images: Tensor, labels: Tensor) -> nn.Module:
    model = recipe.build().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(
        parameter_groups(model, recipe), PEAK_LEARNING_RATE, momentum=0.9, nesterov=True, fused=True
    )
    steps = len(images) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LEARNING_RATE, total_steps=recipe.epochs * steps, pct_start=0.15, cycle_momentum=False
    )
    for epoch in range(recipe.epochs):
        total_loss = 0.0
        for chosen in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
            with mixed_precision(images.device):
                loss = nn.functional.cross_entropy(model(images[chosen]), labels[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.item()
        print(f"epoch {epoch + 1}/{recipe.epochs}  loss {total_loss / steps:.3f}", flush=True)
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    predicted = torch.cat([model(batch).argmax(dim=1) for batch in images.split(BATCH)])
    return (predicted == labels).float().mean().item()


def load_split(split: str, folder: Path) -> tuple[Tensor, Tensor]:
    images, labels = read_split(split, folder)
    return torch.from_numpy(images[:, None].astype(np.float32) / 255), torch.from_numpy(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", choices=RECIPES, help="train just this classifier")
    parser.add_argument("--variant", choices=REPVGG_VARIANTS, help="of the RepVGG: with SiLU, or decay on every branch")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fashion-mnist", type=Path, default=DEBIAN_FOLDER, metavar="FOLDER")
    options = parser.parse_args()

    try:
        train_images, train_labels = load_split("train", options.fashion_mnist)
        test_images, test_labels = load_split("test", options.fashion_mnist)
    except FileNotFoundError as error:
        parser.error(str(error))
    options.folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(options.folder / "calibration.npz", images=train_images[:CALIBRATION_IMAGES].numpy())
    np.savez_compressed(options.folder / "test.npz", images=test_images.numpy(), labels=test_labels.numpy())

    recipes = RECIPES | ({"repvgg": REPVGG_VARIANTS[options.variant]} if options.variant else {})
    for name in [options.only] if options.only else RECIPES:
        torch.manual_seed(options.seed)
        started = time.perf_counter()
        model = train(recipes[name], train_images, train_labels)
        seconds = time.perf_counter() - started
        path = options.folder / f"{name}.onnx"
        write_training_graph(model, test_images[:1], path, ["logits"], CLASS_NAMES, dynamic_batch=True)
        print(f"{path}: test accuracy {accuracy(model, test_images, test_labels):.2%}, trained in {seconds:.0f} s")


if __name__ == "__main__":
    main()
