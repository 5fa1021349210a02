"""How well one model agrees with another, on samples that have no labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.fit.drift import drift
from onnxrep.graph import Model, load, snapshot
from onnxrep.heads.ap50 import ap50
from onnxrep.heads.boxes import Boxes, Limits
from onnxrep.heads.readers import Reader, output_shape, reader_for
from onnxrep.runtime.pixels import image_input
from onnxrep.runtime.runner import Runner

Outputs = Mapping[str, np.ndarray]
Run = Callable[[np.ndarray], Outputs | Sequence[np.ndarray]]  # from a batch, by name or in the model's order
CONFIDENT = 0.4  # the score above which a box is a label
FEWEST_BOXES, MOST_ALIKE = 20, 0.9  # the second is the share of the samples that have one class
LIMITS = Limits(score=0.01, iou=0.6, most=100)


@dataclass
class Agreement:
    measure: Literal["top class", "AP50", "relative error"]
    value: float  # a share that is best at 1; but an error is best at 0
    samples: int
    boxes: int = 0  # that served as labels

    @property
    def loss(self) -> float:
        """0 for full agreement and larger for less, whichever the measure."""
        return self.value if self.measure == "relative error" else 1 - self.value

    @property
    def figure(self) -> str:
        return f"{100 * self.value:.3g} %" if self.measure == "relative error" else f"{100 * self.value:.1f} %"

    def __str__(self) -> str:
        samples = f"{self.samples} sample{'s' * (self.samples != 1)}"
        if self.measure == "top class":
            return f"the same top class on {self.figure} of {samples}"
        if self.measure == "AP50":
            return f"an AP50 of {self.figure} against {self.boxes} confident boxes in {samples}"
        return f"a relative error of {self.figure} on {samples}"


def agreement(model: Model, first: Run, second: Run, samples: Sequence[np.ndarray]) -> Agreement:
    """Of `second` with `first`. Both have the input and outputs of `model`, and samples have no batch axis."""
    return Baseline(model, samples, first).agreement(second)


def in_onnxruntime(model: Model) -> Callable[[np.ndarray], Outputs]:
    """The model as it is now. A quantized one is run as written, since integer kernels round in their own ways."""
    is_quantized = any(node.op == "QuantizeLinear" for node in model.graph.nodes)
    runner = Runner(snapshot(model), optimization="none" if is_quantized else "all")
    name = model.graph.inputs[0].name
    return lambda batch: runner({name: batch})


class Baseline:
    """What a model makes of the samples, to hold any number of others against. Later edits to it change nothing.

    `run` stands in for onnxruntime. A detector that is sure of no box is measured by its relative error.
    """

    def __init__(self, model: Model, samples: Sequence[np.ndarray], run: Run | None = None) -> None:
        if not len(samples):
            raise OnnxrepError("there are no samples to measure the agreement on")
        self.samples, self._run = samples, run or in_onnxruntime(model)
        self._ending = _Ending(model, samples[0].shape)
        self._answers = self._ending.answers(self._run, samples)
        if self._ending.reader and not any((boxes.scores > CONFIDENT).any() for boxes in self._answers):
            self._answers = []

    @property
    def is_telling(self) -> bool:
        """Whether a worse model would show in the agreement, by other classes or boxes."""
        if self._ending.reader:
            return sum((boxes.scores > CONFIDENT).sum() for boxes in self._answers) >= FEWEST_BOXES
        return bool(self._answers) and max(Counter(self._answers).values()) <= MOST_ALIKE * len(self._answers)

    def agreement(self, other: Run | Model, model: Model | None = None) -> Agreement:
        """`other` has the baseline's outputs, or else those of `model`, as when only one of the two is cut."""
        run = in_onnxruntime(other) if isinstance(other, Model) else other
        model = other if isinstance(other, Model) else model
        ending = self._ending
        if model and ending_of(model) != ending.signature:
            ending = _Ending(model, self.samples[0].shape)
        if self._answers and (ending.is_classifier, bool(ending.reader)) == (
            self._ending.is_classifier,
            bool(self._ending.reader),
        ):
            return of_answers(self._answers, ending.answers(run, self.samples))
        pairs = zip(self._ending.by_sample(self._run, self.samples), ending.by_sample(run, self.samples))
        return of_outputs(pairs, self._ending.names, ending.names, len(self.samples))


def ending_of(model: Model) -> tuple[object, ...]:
    """Models that are equal in this are read alike, even if rounding hides the decoder of one."""
    return [(each.name, output_shape(each)[1:]) for each in model.graph.outputs], model.record.get("head")


def is_classifier(model: Model) -> bool:
    shapes = [output_shape(output)[1:] for output in model.graph.outputs]
    return all(shape and shape[1:].count(1) == len(shape) - 1 for shape in shapes) and (shapes[0][0] or 0) > 1


class _Ending:
    """How to read a model's outputs."""

    def __init__(self, model: Model, sample: tuple[int, ...]) -> None:
        self.names, self.signature = [output.name for output in model.graph.outputs], ending_of(model)
        self.batch = (model.graph.inputs[0].shape or (1,))[0] or 1
        self.is_classifier = is_classifier(model)
        self.reader = None if self.is_classifier else self._reader(model, [self.batch, *sample])

    def _reader(self, model: Model, shape: list[int]) -> Reader | None:
        try:
            image, axis = image_input(model)
            height, width = shape[1:3] if axis == 3 else shape[2:]
            reader = reader_for(model if image.size else load(snapshot(model), {image.name: shape}), (width, height))
        except OnnxrepError:
            return None
        return reader if set(reader.outputs) <= set(self.names) else None

    def _batches(self, run: Run, samples: Iterable[np.ndarray]) -> Iterator[tuple[Outputs, int]]:
        """With how many of each batch are samples, and not filling."""
        stream = iter(samples)
        while part := list(islice(stream, self.batch)):
            result = run(np.stack(part + part[-1:] * (self.batch - len(part))))
            yield result if isinstance(result, Mapping) else dict(zip(self.names, result)), len(part)

    def by_sample(self, run: Run, samples: Iterable[np.ndarray]) -> Iterator[Outputs]:
        for outputs, count in self._batches(run, samples):
            yield from (part_of(outputs, self.names, place, self.batch) for place in range(count))

    def answers(self, run: Run, samples: Iterable[np.ndarray]) -> list[Any]:
        """Each sample's top class or its boxes; or nothing, for any other model."""
        if self.reader:
            batches, read = self._batches(run, samples), self.reader.read
            return [_boxes(read, outputs, place, self.batch) for outputs, count in batches for place in range(count)]
        return [top_class(each[self.names[0]]) for each in self.by_sample(run, samples)] if self.is_classifier else []


def _boxes(read: Callable[..., Boxes], outputs: Outputs, place: int, batch: int) -> Boxes:
    try:
        return read(outputs, place, batch, LIMITS, None)
    except OnnxrepError:  # rounding has ruined the outputs, which is for the figure to say
        return Boxes(np.empty((0, 4)), np.empty(0), np.empty(0, int))


def part_of(outputs: Outputs, names: Sequence[str], place: int, batch: int) -> Outputs:
    """One sample's outputs. One without a batch axis is taken whole."""
    return {name: outputs[name][place] if np.shape(outputs[name])[:1] == (batch,) else outputs[name] for name in names}


def top_class(scores: np.ndarray) -> int:
    return -1 if np.isnan(scores).any() else int(np.argmax(scores))


def of_answers(first: Sequence[Any], second: Sequence[Any]) -> Agreement:
    """From each sample's top class, or its boxes."""
    if not isinstance(first[0], Boxes):
        return Agreement("top class", float(np.mean([a == b != -1 for a, b in zip(first, second)])), len(first))
    labels = [boxes.only(boxes.scores > CONFIDENT) for boxes in first]
    return Agreement("AP50", ap50(labels, second), len(first), sum(len(each.scores) for each in labels))


def of_outputs(
    pairs: Iterable[tuple[Outputs, Outputs]], names: Sequence[str], others: Sequence[str], count: int
) -> Agreement:
    """The drift of the output that moved most. Outputs are paired by their names, or else by their places."""
    others = names if set(names) <= set(others) else others

    def paired(first: Outputs, second: Outputs) -> tuple[Outputs, Outputs]:
        if [np.size(first[name]) for name in names] != [np.size(second[name]) for name in others]:
            raise OnnxrepError(
                "the models have other outputs, and the first finds no class or confident box to compare"
            )
        return first, {name: np.reshape(second[other], np.shape(first[name])) for name, other in zip(names, others)}

    return Agreement("relative error", drift((paired(*pair) for pair in pairs), names), count)
