"""Seeded crops of scikit-image's photographs. Every third photograph is kept for the test alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

PHOTOGRAPHS = (
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png", "coffee.png"),
    *("coins.png", "grass.png", "gravel.png", "hubble_deep_field.jpg", "ihc.png", "moon.png", "motorcycle_left.png"),
    *("page.png", "retina.jpg", "rocket.jpg", "text.png"),
)
UNSEEN = PHOTOGRAPHS[1::3]
FITTED = tuple(name for name in PHOTOGRAPHS if name not in UNSEEN)
SIDE = 224
SHARE_OF_SHORTER_SIDE = (0.4, 1.0)


def crops(names: Sequence[str], count: int, seed: int) -> Iterator[Image.Image]:
    photographs = [Image.open(Path(skimage.data.data_dir, name)).convert("RGB") for name in names]
    random = np.random.default_rng(seed)
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = min(photograph.size) * random.uniform(*SHARE_OF_SHORTER_SIDE)
        left, top = (random.uniform(0, size - side) for size in photograph.size)
        yield photograph.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
