"""YOLO's text files: one for each image, with a class and a relative box on each line."""

from __future__ import annotations

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxrep.errors import OnnxrepError, first_line
from onnxrep.evaluation.dataset import HELD_OUT, Dataset, Sample, child, entries, read_lines, read_text, require_images
from onnxrep.extras import needs_extra
from onnxrep.image_files import list_images

MOST_CLASSES = 100_000
NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def read_settings(path: Path) -> dict[str, Any]:
    with needs_extra("eval"):
        import yaml
    try:
        settings = yaml.load(read_text(path), yaml.BaseLoader)  # all is text, so that a class may be called "no"
    except (yaml.YAMLError, RecursionError) as error:
        raise OnnxrepError(f"{path} is not YAML: {first_line(error)}") from None
    return settings if isinstance(settings, dict) else {}


def settings_in(folder: Path) -> Path | None:
    """The folder's data.yaml, under whatever name."""
    found = [path for path in entries(folder, ".yaml", ".yml") if {"names", "nc"} & read_settings(path).keys()]
    if len(found) > 1:
        raise OnnxrepError(f"{folder} holds {', '.join(path.name for path in found)}; pass one of them to --data")
    return found[0] if found else None


def read_yolo_settings(path: Path) -> Dataset:
    settings = read_settings(path)
    split = next((settings[key] for key in HELD_OUT if settings.get(key)), None)
    places = [_locate(path, settings, str(each)) for each in ([split] if isinstance(split, str) else split or ())]
    images = [image for place in places or [held_out(path.parent)] for image in images_at(place)]
    dataset = read_yolo(images, path, settings)
    if dataset is None:
        raise OnnxrepError(f"none of the images that {path} names has a label file")
    return dataset


def _locate(path: Path, settings: dict[str, Any], entry: str) -> Path:
    """A data.yaml often names the place where its folder once was, so the folder that holds it is tried too."""
    here, root, entry = path.absolute().parent, str(settings.get("path", "")), entry.replace("\\", "/")
    places = [base / entry for base in (here / root, here, here.parent / root, here / "datasets" / root)]
    parts = Path(entry).parts
    places += [here.joinpath(*parts[start:]) for start in range(1, len(parts)) if start + 1 < len(parts) or start == 1]
    found = next((place for place in places if place.exists()), None)
    if found is None:
        raise OnnxrepError(f"{path} names {entry}, but there is no {places[0]}")
    return found


def held_out(folder: Path) -> Path:
    """The folder of the images to score on: val/images, images/val, images, or the folder itself."""
    for names in (HELD_OUT, ("images",), HELD_OUT):
        inner = child(folder, *names)
        folder = inner if inner and inner.is_dir() else folder
    return folder


def images_at(place: Path) -> list[Path]:
    """Those in a folder, or those that a text file lists."""
    if place.is_dir():
        return list_images(place)
    listed = [line.replace("\\", "/") for line in read_lines(place)]
    if not listed:
        raise OnnxrepError(f"{place} lists no images")
    bases = (place.parent, place.absolute().parent.parent, Path())
    base = next((base for base in bases if (base / listed[0]).is_file()), place.parent)
    images = [base / line for line in listed]
    require_images(images, place)
    return images


def read_yolo(images: list[Path], source: Path, settings: dict[str, Any] | None = None) -> Dataset | None:
    """None if no image has a label file."""
    labels_for = cache(lambda folder: _label_files(Path(os.path.abspath(folder))))
    images = list(dict.fromkeys(images))
    files = [labels_for(os.path.dirname(image)).get(image.stem) for image in images]
    first = next(filter(None, files), None)
    if first is None:
        return None
    nearby = list(first.parents)[:3]
    if settings is None:
        found = next(filter(None, map(settings_in, nearby)), None)
        settings = read_settings(found) if found else {}
    names = _names(settings, nearby, source)
    read = partial(_objects, classes=len(names) or MOST_CLASSES, has_keypoints="kpt_shape" in settings)
    objects = [read(file) if file else np.empty((0, 5)) for file in files]
    samples = [Sample(image, rows[:, 0].astype(int), rows[:, 1:], True) for image, rows in zip(images, objects)]
    highest = max(sample.labels.max(initial=0) for sample in samples)
    unlabelled = files.count(None)
    notes = [f"{unlabelled} of the images have no label file, and count as background."] if unlabelled else []
    return Dataset("detection", samples, names or [str(label) for label in range(highest + 1)], None, notes)


def _label_files(folder: Path) -> dict[str, Path]:
    """By stem: beside the images, or under `labels` in place of the last `images` in their path."""
    images = next((each for each in (folder, *folder.parents) if each.name.lower() in ("images", "jpegimages")), None)
    labels = child(images.parent, "labels") if images else child(folder, "labels")
    places = [folder, labels / folder.relative_to(images or folder)] if labels else [folder]
    return {path.stem: path for place in places for path in entries(place, ".txt")}


def _names(settings: dict[str, Any], folders: list[Path], source: Path) -> list[str]:
    names = settings.get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not names:
        file = next(filter(None, (child(folder, *NAME_FILES) for folder in folders)), None)
        return read_lines(file) if file else []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise OnnxrepError(f"the names for {source} must be a list, or be numbered from 0 without a gap")
    return names


def _objects(path: Path, classes: int, has_keypoints: bool) -> np.ndarray:
    """Rows of a class and four corners. A polygon gives its bounds, and a line that is repeated counts once."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            label, *values = map(float, line.replace(",", " ").split())
            if len(values) >= 6 and len(values) % 2 == 0 and not has_keypoints:
                box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
            else:
                x, y, width, height = values[:4]
                box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        except ValueError:
            raise OnnxrepError(f"{path}, line {number}: expected a class, then x, y, width and height") from None
        if not (label.is_integer() and 0 <= label < classes):
            raise OnnxrepError(f"{path}, line {number}: the class {label:g} is not one of 0 to {classes - 1}")
        if not (-1 <= box[0] <= box[2] <= 2 and -1 <= box[1] <= box[3] <= 2):
            raise OnnxrepError(f"{path}, line {number}: a box must be in shares of the image, from 0 to 1")
        rows.append((label, *box))
    return np.array(list(dict.fromkeys(rows))).reshape(-1, 5)
