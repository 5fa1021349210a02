"""`evaluate` without labels: how well each model agrees with the first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxrep.errors import OnnxrepError
from onnxrep.evaluation.image_model import ImageModel, Seen
from onnxrep.evaluation.results import Evaluation
from onnxrep.fit.agreement import (
    CONFIDENT,
    LIMITS,
    Agreement,
    Outputs,
    is_classifier,
    of_answers,
    of_outputs,
    part_of,
    top_class,
)
from onnxrep.heads.readers import NoDetector, Reader
from onnxrep.measure.lineup import about

_KEYS = {"top class": "same_top_class", "AP50": "agreement_ap50", "relative error": "relative_error"}


def compare(names: Sequence[str], networks: Sequence[ImageModel], images: list[Path], crop: float) -> list[Evaluation]:
    """Each is fed in its own way, so one may hold its preprocessing, or run at another size."""
    models: list[_Viewer] = []
    for name, network in zip(names, networks):
        with about(name):
            models.append(_Viewer(name, network, images, crop, models[0] if models else None))
    first, *others = models
    expected = first.answers()
    if first.reader and not any((boxes.scores > CONFIDENT).any() for boxes in expected):
        first.notes.append(f"It finds no box that scores above {CONFIDENT}, so the outputs themselves are compared.")
        expected = []
    results = []
    for each in others:
        with about(each.name):
            if expected:
                found = of_answers(expected, each.answers())
            else:
                found = of_outputs(zip(first.outputs(), each.outputs()), first.names, each.names, len(images))
        each.notes.append(f"Against {first.name}, it has {found}.")
        results.append(each.result(found, found.value))
    return [first.result(found, None), *results]


class _Viewer:
    def __init__(self, name: str, network: ImageModel, images: list[Path], crop: float, first: _Viewer | None) -> None:
        self.name, self.network, self.images, self.crop = name, network, images, crop
        self.is_classifier = is_classifier(network.model)
        self.reader: Reader | None = None
        if first and first.reader:
            self.reader = network.reader(like=first.network)
        elif not first and not self.is_classifier:
            with suppress(NoDetector):
                self.reader = network.reader()
        if first and first.is_classifier != self.is_classifier:
            raise OnnxrepError(f"it cannot be compared with {first.name}: only one of the two is a classifier")
        self.names = [output.name for output in network.model.graph.outputs]
        self.notes = [network.feeding(self.is_classifier), *([self.reader.note] if self.reader else [])]

    def _see(self) -> Iterator[Seen]:
        files = [(path, None) for path in self.images]
        return self.network.see(files, self.names, self.network.fit(self.is_classifier), self.name, self.crop)

    def outputs(self) -> Iterator[Outputs]:
        return (part_of(seen.outputs, self.names, seen.place, self.network.batch) for seen in self._see())

    def answers(self) -> list[Any]:
        """Each image's top class or its boxes; or nothing, for any other model."""
        if reader := self.reader:
            found = (
                (reader.read(seen.outputs, seen.place, self.network.batch, LIMITS, None), seen) for seen in self._see()
            )
            return [boxes.on_image(seen.placement, seen.size).with_area() for boxes, seen in found]
        return [top_class(each[self.names[0]]) for each in self.outputs()] if self.is_classifier else []

    def result(self, found: Agreement, value: float | None) -> Evaluation:
        metrics = {_KEYS[found.measure]: value}
        return Evaluation(self.name, "agreement", found.samples, metrics, [], self.notes, self.network.model.warnings)
