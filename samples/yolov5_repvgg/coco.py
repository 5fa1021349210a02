"""Read a COCO-format data set as square training examples."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

PADDING_COLOUR = (114, 114, 114)


class CocoImages:
    """The images in a seeded order that is reshuffled on every pass, letterboxed and mirrored at random."""

    def __init__(self, annotations: Path, size: int, seed: int = 0, image_folder: Path | None = None) -> None:
        if annotations.is_dir():
            annotations = annotations / "annotations.json"
        dataset = json.loads(annotations.read_text(encoding="utf-8"))
        for key in ("images", "annotations", "categories"):
            if not isinstance(dataset, dict) or not dataset.get(key):
                raise ValueError(f"{annotations} is not COCO detection data: it has no {key}")
        categories = sorted(dataset["categories"], key=lambda category: category["id"])
        label_of = {category["id"]: label for label, category in enumerate(categories)}
        objects_of = defaultdict(list)
        for annotation in dataset["annotations"]:
            left, top, width, height = annotation["bbox"]
            if not annotation.get("iscrowd") and width > 0 and height > 0:
                label = label_of[annotation["category_id"]]
                objects_of[annotation["image_id"]].append((label, left, top, left + width, top + height))

        self.class_names = tuple(category["name"] for category in categories)
        self.paths = [(image_folder or annotations.parent) / image["file_name"] for image in dataset["images"]]
        self.objects = [np.array(objects_of[image["id"]], np.float32).reshape(-1, 5) for image in dataset["images"]]
        self.size = size
        self.seed = seed
        self._pass_number = -1
        self._order = self._mirrored = np.empty(0)
        for path in self.paths:
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing: name the images' folder with --images")

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a uint8 RGB image [S, S, 3] and its objects [N, 5] as class, left, top, right, bottom."""
        pass_number, position = divmod(index, len(self.paths))
        if pass_number != self._pass_number:
            random = np.random.default_rng([self.seed, pass_number])
            self._order, self._mirrored = random.permutation(len(self.paths)), random.random(len(self.paths)) < 0.5
            self._pass_number = pass_number
        pixels, objects = self._letterboxed(self._order[position])
        if self._mirrored[position]:
            pixels = pixels[:, ::-1]
            objects[:, [1, 3]] = self.size - objects[:, [3, 1]]
        return pixels, objects

    def _letterboxed(self, chosen: int) -> tuple[np.ndarray, np.ndarray]:
        with Image.open(self.paths[chosen]) as image:
            scale = self.size / max(image.size)
            width, height = (max(1, round(side * scale)) for side in image.size)
            resized = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        corner = ((self.size - width) // 2, (self.size - height) // 2)
        canvas = Image.new("RGB", (self.size, self.size), PADDING_COLOUR)
        canvas.paste(resized, corner)
        objects = self.objects[chosen].copy()
        objects[:, 1:] = objects[:, 1:] * scale + np.tile(corner, 2)
        return np.asarray(canvas), objects
