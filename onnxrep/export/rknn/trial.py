"""Holding the compiler's simulator against the float model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.export.rknn.feeding import Pixels
from onnxrep.export.rknn.samples import batches
from onnxrep.export.rknn.toolkit import Feed
from onnxrep.fit.agreement import Agreement, Baseline
from onnxrep.fit.drift import drift
from onnxrep.fit.samples import batch_size
from onnxrep.graph import Model, snapshot
from onnxrep.graph.save import value_info
from onnxrep.options import Options
from onnxrep.runtime.feeds import Inputs
from onnxrep.runtime.runner import Runner

Outputs = Sequence[np.ndarray]


def for_compiler(model: Model, samples: np.ndarray, pixels: Pixels | None) -> list[Feed]:
    return [[_fed(batch, pixels)] for batch in batches(samples, batch_size(model.graph.inputs[0]))]


def _fed(values: np.ndarray, pixels: Pixels | None) -> np.ndarray:
    return np.clip(pixels.levels(values).round(), 0, 255).astype(np.uint8) if pixels else values


class HeldOut:
    """A trial on samples that nothing was fitted or calibrated on."""

    def __init__(self, model: Model, samples: np.ndarray, pixels: Pixels | None) -> None:
        self._model, self._samples = model, samples
        self.feeds = for_compiler(model, samples, pixels)

    def agreement(self, outputs: Sequence[Outputs]) -> Agreement:
        inputs = batches(self._samples, batch_size(self._model.graph.inputs[0]))
        answers = {hash(batch.tobytes()): _shaped(self._model, each) for batch, each in zip(inputs, outputs)}
        return Baseline(self._model, list(self._samples)).agreement(lambda batch: answers[hash(batch.tobytes())])


class OneInput:
    """A trial without samples: on the user's --input-data, or else on noise."""

    def __init__(self, model: Model, options: Options, pixels: Pixels | None) -> None:
        self._model, inputs = model, model.graph.inputs
        rounds = Inputs.for_model(model, {}, options.input_data).rounds([value_info(x) for x in inputs])
        self._feed = dict(next(next(rounds)))
        self.feeds: list[Feed] = [[self._feed[x.name] for x in inputs]]
        if pixels:
            levels = pixels.levels(given := self._feed[inputs[0].name])
            if options.input_data is None:
                levels = np.random.default_rng(0).integers(0, 256, levels.shape, np.uint8)
                self._feed[inputs[0].name] = pixels.values(levels).astype(given.dtype)
            self.feeds = [[levels]]

    def agreement(self, outputs: Sequence[Outputs]) -> Agreement:
        expected, actual = Runner(snapshot(self._model), once=True)(self._feed), _shaped(self._model, outputs[0])
        return Agreement("relative error", drift([(expected, actual)], list(actual)), 1)


def _shaped(model: Model, outputs: Outputs) -> dict[str, np.ndarray]:
    ends = model.graph.outputs
    if len(ends) != len(outputs) or any(end.size not in (None, each.size) for end, each in zip(ends, outputs)):
        raise OnnxrepError("rknn-toolkit2 built a model with other outputs than it was given")
    return {
        end.name: each if end.size is None else each.reshape([n or 0 for n in end.shape or ()])
        for end, each in zip(ends, outputs)
    }
