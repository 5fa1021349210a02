"""Gather examples into the tensors that training takes."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Examples(Protocol):
    class_names: tuple[str, ...]

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class Targets:
    """All the objects of a batch, one a row."""

    image: Tensor  # [T], position in the batch
    label: Tensor  # [T]
    box: Tensor  # [T, 4], centre and size in pixels


def load_batch(examples: Examples, indices: range, device: torch.device) -> tuple[Tensor, Targets]:
    pixels, objects = zip(*(examples.example(index) for index in indices), strict=True)
    images = torch.from_numpy(np.stack(pixels)).to(device).permute(0, 3, 1, 2) / 255
    image = torch.from_numpy(np.repeat(np.arange(len(objects)), [len(rows) for rows in objects])).to(device)
    label, low, high = torch.from_numpy(np.concatenate(objects)).to(device).split([1, 2, 2], dim=1)
    return images, Targets(image, label[:, 0].long(), torch.cat([(low + high) / 2, high - low], dim=1))
