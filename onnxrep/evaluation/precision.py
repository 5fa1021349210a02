"""Average precision: COCO's from faster-coco-eval, and PASCAL VOC's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxrep.evaluation.boxes import Boxes, areas, intersections, ious
from onnxrep.evaluation.results import ClassResult, Metrics
from onnxrep.extras import needs_extra

VOC_IOU = 0.5
_RECALLS = [step / 100 for step in range(101)]
_AT_50, _AT_75 = 0, 5  # among COCO's ten IoU thresholds


class Truth(NamedTuple):
    """An image's objects, in pixels."""

    corners: np.ndarray
    labels: np.ndarray
    crowds: np.ndarray
    areas: np.ndarray


def coco_library() -> Any:
    with needs_extra("eval"):
        import faster_coco_eval
    return faster_coco_eval


def average_precision(
    truths: Sequence[Truth], found: Sequence[Boxes], names: dict[int, str]
) -> tuple[Metrics, list[ClassResult]]:
    """Over the classes in `names`, each of which has an object."""
    objects = np.concatenate([truth.labels[~truth.crowds] for truth in truths])
    outcomes = np.concatenate([_voc_outcomes(truth, boxes) for truth, boxes in zip(truths, found)])
    labels, scores = (np.concatenate([getattr(boxes, part) for boxes in found]) for part in ("labels", "scores"))
    table = _coco_precision(truths, found, sorted(names))
    classes = []
    for place, label in enumerate(sorted(names)):
        count, own = int((objects == label).sum()), np.flatnonzero((labels == label) & (outcomes >= 0))
        voc = voc_precision(outcomes[own[np.argsort(-scores[own], kind="stable")]], count)
        metrics = _coco_metrics(table[:, :, place], by_size=False) | voc
        curve = table[_AT_50, :, place, 0].round(5).tolist()
        classes.append(ClassResult(names[label], count, metrics, list(_RECALLS), curve))
    means = {key: float(np.mean([each.metrics[key] or 0 for each in classes])) for key in voc}
    return _coco_metrics(table, by_size=True) | means, classes


def _coco_precision(truths: Sequence[Truth], found: Sequence[Boxes], labels: list[int]) -> np.ndarray:
    """By IoU threshold, recall, class and size; -1 where there is no object."""
    library = coco_library()

    def collection(images: Sequence[Any], columns: Any) -> Any:
        entries: list[dict[str, Any]] = []
        for image, each in enumerate(images):
            boxes = np.hstack([each.corners[:, :2], each.corners[:, 2:] - each.corners[:, :2]])
            fields = {"bbox": boxes, "category_id": each.labels, **columns(each)}
            for row in zip(*(values.tolist() for values in fields.values())):
                entries.append(dict(zip(fields, row), id=len(entries) + 1, image_id=image))
        coco = library.COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": label} for label in labels],
            "annotations": entries,
        }
        coco.createIndex()
        return coco

    evaluation = library.COCOeval_faster(
        collection(truths, lambda truth: {"area": truth.areas, "iscrowd": truth.crowds.astype(int)}),
        collection(found, lambda boxes: {"area": areas(boxes.corners), "score": boxes.scores}),
        "bbox",
    )
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"])[..., -1]


def _coco_metrics(table: np.ndarray, by_size: bool) -> Metrics:
    parts = {"ap": table[..., 0], "ap50": table[_AT_50, ..., 0], "ap75": table[_AT_75, ..., 0]}
    if by_size:
        parts |= {f"ap_{size}": table[..., i] for i, size in enumerate(("small", "medium", "large"), 1)}
    return {key: float(part[part >= 0].mean()) if (part >= 0).any() else None for key, part in parts.items()}


def _voc_outcomes(truth: Truth, found: Boxes) -> np.ndarray:
    """1 for the best detection of an object, -1 for one in a crowd, which counts neither way, and 0 for the rest."""
    outcomes = np.zeros(len(found.scores), np.int8)
    if not len(truth.labels) or not len(outcomes):
        return outcomes
    is_alike = np.equal.outer(found.labels, truth.labels)
    if truth.crowds.any():
        covered = intersections(found.corners, truth.corners) > VOC_IOU * areas(found.corners)[:, None]
        outcomes[(covered & is_alike & truth.crowds).any(axis=1)] = -1
    overlaps = ious(found.corners, truth.corners) * (is_alike & ~truth.crowds)
    close = np.flatnonzero(overlaps.max(axis=1) >= VOC_IOU)
    outcomes[close[np.unique(overlaps[close].argmax(axis=1), return_index=True)[1]]] = 1
    return outcomes


def voc_precision(is_hit: np.ndarray, objects: int) -> Metrics:
    """From a class's detections, best first: VOC 2007's mean at eleven recalls, and the later area under the curve."""
    hits = np.cumsum(is_hit, dtype=int)
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    at_tenths = envelope[np.searchsorted(10 * hits, np.arange(11) * objects)]
    return {"voc_11_point": float(at_tenths.mean()), "voc_all_point": float(envelope[:-1] @ is_hit / objects)}
