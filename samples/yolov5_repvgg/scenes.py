"""Build detection scenes from Fashion-MNIST, and write them as a COCO-format folder. Needs only numpy and Pillow."""

import argparse
import json
from pathlib import Path

import numpy as np
from fashion_mnist import CLASS_NAMES, DEBIAN_FOLDER, FILE_PREFIXES, read_split
from PIL import Image

MOST_GARMENTS = 6
GARMENT_SIDE_RANGE = (0.16, 0.8)  # as fractions of the scene's side
MOST_OVERLAP = 0.15  # as a fraction of the smaller box
PLACEMENT_TRIES = 8
INK_THRESHOLD = 16  # fainter pixels are compression noise around the garment
OPAQUE_FROM = 48


class Scenes:
    """An endless, seeded sequence of scenes whose garments all come from one split."""

    class_names = CLASS_NAMES

    def __init__(self, split: str, size: int, seed: int = 0, folder: Path = DEBIAN_FOLDER) -> None:
        self.garments, self.labels = read_split(split, folder)
        self.size = size
        self.seed = (seed, list(FILE_PREFIXES).index(split))

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a uint8 RGB image [S, S, 3] and its objects [N, 5] as class, left, top, right, bottom."""
        random = np.random.default_rng([*self.seed, index])
        corner_colours = random.integers(0, 90, (3, 3, 3), dtype=np.uint8)
        canvas = Image.fromarray(corner_colours).resize((self.size, self.size), Image.Resampling.BILINEAR)
        objects: list[tuple[int, ...]] = []
        for chosen in random.integers(len(self.garments), size=random.integers(2, MOST_GARMENTS + 1)):
            garment = self._cut_out(self.garments[chosen], random)
            box = self._free_place(garment.size, [placed[1:] for placed in objects], random)
            if box is not None:
                _paint(canvas, garment, box, tint=random.uniform(0.55, 1.0, 3))
                objects.append((self.labels[chosen], *box))
        return np.asarray(canvas), np.array(objects, np.float32)

    def _cut_out(self, pixels: np.ndarray, random: np.random.Generator) -> Image.Image:
        ink = pixels > INK_THRESHOLD
        rows, columns = np.flatnonzero(ink.any(axis=1)), np.flatnonzero(ink.any(axis=0))
        tight = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        scale = self.size * np.exp(random.uniform(*np.log(GARMENT_SIDE_RANGE))) / max(tight.shape)
        height, width = (max(2, round(side * scale)) for side in tight.shape)
        return Image.fromarray(tight).resize((width, height), Image.Resampling.BILINEAR)

    def _free_place(
        self, extent: tuple[int, int], taken: list[tuple[int, ...]], random: np.random.Generator
    ) -> tuple[int, ...] | None:
        width, height = extent
        corners = random.integers(0, (self.size - width + 1, self.size - height + 1), (PLACEMENT_TRIES, 2))
        for left, top in corners.tolist():
            box = (left, top, left + width, top + height)
            if all(_overlap(box, other) <= MOST_OVERLAP for other in taken):
                return box
        return None


def _overlap(first: tuple[int, ...], second: tuple[int, ...]) -> float:
    width = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    height = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    return width * height / min((right - left) * (bottom - top) for left, top, right, bottom in (first, second))


def _paint(canvas: Image.Image, garment: Image.Image, box: tuple[int, ...], tint: np.ndarray) -> None:
    shade = np.asarray(garment, np.float32)
    # Lifting the blacks keeps dark garments visible on the dark background.
    lifted = 80 + shade * (175 / 255)
    colour = Image.merge("RGB", [Image.fromarray((lifted * share).astype(np.uint8)) for share in tint.tolist()])
    opacity = Image.fromarray(np.minimum(shade * (255 / OPAQUE_FROM), 255).astype(np.uint8))
    canvas.paste(colour, box, opacity)


def write_coco(scenes: Scenes, count: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for index in range(count):
        pixels, objects = scenes.example(index)
        file_name = f"{index:05d}.png"
        Image.fromarray(pixels).save(folder / file_name)
        images.append({"id": index + 1, "file_name": file_name, "width": scenes.size, "height": scenes.size})
        for label, left, top, right, bottom in objects.astype(int).tolist():
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index + 1,
                    "category_id": label + 1,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "iscrowd": 0,
                }
            )
    dataset = {
        "info": {"description": "Scenes built from Fashion-MNIST (Zalando Research, MIT licence)"},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": label + 1, "name": name} for label, name in enumerate(scenes.class_names)],
    }
    (folder / "annotations.json").write_text(json.dumps(dataset) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the images and annotations.json go")
    parser.add_argument("--split", choices=FILE_PREFIXES, default="test", help="test (the default) is held out")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--size", type=int, default=128, help="side in pixels")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fashion-mnist", type=Path, default=DEBIAN_FOLDER, metavar="FOLDER")
    options = parser.parse_args()
    if options.size < 32 or options.count < 1 or options.seed < 0:
        parser.error("--size must be at least 32, --count at least 1 and --seed at least 0")
    try:
        scenes = Scenes(options.split, options.size, options.seed, options.fashion_mnist)
    except FileNotFoundError as error:
        parser.error(str(error))
    write_coco(scenes, options.count, options.folder)


if __name__ == "__main__":
    main()
