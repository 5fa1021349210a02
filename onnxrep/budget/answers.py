"""What a classifier or a detector says of each view of the samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from onnxrep.budget.frames import Frames, Sides
from onnxrep.errors import OnnxrepError
from onnxrep.fit.agreement import LIMITS, part_of
from onnxrep.fit.loss import as_logits
from onnxrep.fit.samples import batch_size, batches
from onnxrep.graph import Model
from onnxrep.heads.boxes import Boxes
from onnxrep.heads.readers import Reader, output_shape, reader_for
from onnxrep.progress import track
from onnxrep.runtime.engines import Engine
from onnxrep.runtime.images import ImageInput

Answers = list[Any]  # for each view, of the first so many samples: their boxes, or their rows of logits


class Subject(NamedTuple):
    """`engine` stands for `model`, which says how to read the outputs."""

    model: Model
    engine: Engine
    sides: Sides | None


def answers_of(subject: Subject, frames: Frames, views: Sequence[tuple[int, int]], finds_boxes: bool) -> Answers:
    """`views` are the index of each sample and its number of them, the most first. Boxes lie on the photographs."""
    found: Answers = [[] for _ in range(views[0][1] if views else 0)]
    for view, answer in _each(subject, frames, views, finds_boxes):
        found[view].append(answer)
    return found if finds_boxes else [as_logits(np.array(rows, float)) for rows in found]


def _each(
    subject: Subject, frames: Frames, views: Sequence[tuple[int, int]], finds_boxes: bool
) -> Iterator[tuple[int, Any]]:
    model, reader = subject.model, box_reader(subject.model) if finds_boxes else None
    image, first = model.graph.inputs[0], model.graph.outputs[0].name
    size = batch_size(image)
    shown = (
        each
        for index, count in track(views, "Judging")
        for each in enumerate(frames.views(index, subject.sides, count))
    )
    while part := list(islice(shown, size)):
        (batch,) = batches((each.sample for _, each in part), size)
        outputs = subject.engine({image.name: batch})
        for place, (view, (_, placement, photograph)) in enumerate(part):
            if reader is None:
                yield view, np.ravel(part_of(outputs, [first], place, size)[first]).copy()
                continue
            try:
                boxes = reader.read(outputs, place, size, LIMITS, None)
            except OnnxrepError:  # its outputs are ruined, which is for the figure to say
                boxes = Boxes(np.empty((0, 4)), np.empty(0), np.empty(0, int))
            if placement.scale_x < 0:
                boxes = boxes._replace(corners=boxes.corners[:, [2, 1, 0, 3]])
            yield view, boxes.on_image(placement, photograph)


def class_count(model: Model) -> int:
    """0 unless its first output has a score for each."""
    count, *rest = output_shape(model.graph.outputs[0])[1:] or (0,)
    return count or 0 if set(rest) <= {1} else 0


def box_reader(model: Model) -> Reader:
    form = ImageInput.of(model)
    reader = reader_for(model, (form.width, form.height))
    if not set(reader.outputs) <= {output.name for output in model.graph.outputs}:
        raise OnnxrepError("the model's boxes can only be read at its head; pass --cut-head")
    return reader
