"""Making the user's model at any size and with any fit: quickly for a trial, or with all that they asked for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxrep.budget.answers import Subject
from onnxrep.budget.clock import at_size_of
from onnxrep.budget.frames import Frames, Sides
from onnxrep.errors import OnnxrepError
from onnxrep.fit.calibration import ADVISED_SAMPLES, Split, split_of
from onnxrep.fit.exposure import Exposure
from onnxrep.fit.network import Variant
from onnxrep.fit.samples import Samples
from onnxrep.graph import Model, ModelSource, Snapshot, load, snapshot
from onnxrep.graph.inputs import DYNAMIC
from onnxrep.graph.totals import totals
from onnxrep.options import Options
from onnxrep.runtime.engines import ENGINES, Engine
from onnxrep.runtime.images import ImageSamples
from onnxrep.runtime.pixels import image_input
from onnxrep.runtime.response import up_to
from onnxrep.stages.calibrate import read_samples
from onnxrep.stages.opening import open_model
from onnxrep.stages.pipeline import Outcome, run_pipeline
from onnxrep.stages.run import Build, Run, Steering
from onnxrep.stages.steer import apply_variant
from onnxrep.targets.read import load_target

FEWEST_SAMPLES, TIMED_SAMPLES = 32, 4
_FOR_TRIALS: dict[str, Any] = {
    **dict.fromkeys(("max_loss", "speed_up", "data", "calibrate", "crop", "resample", "seed", "input_data")),
    **dict.fromkeys(("verify", "stretch", "int8", "int8_friendly"), False),
    **dict.fromkeys(("allow_illegal", "mixed_precision"), True),
}


class Made(NamedTuple):
    outcome: Outcome
    unfitted: Model  # after the exact steps, as a fit needs it
    subject: Subject  # before any NMS, and in 8 bits if the result is
    sample: np.ndarray
    deployed: Snapshot | None


class Workshop:
    def __init__(
        self,
        source: ModelSource | Model,
        options: Options,
        build: Build | None,
        deploy: Callable[[Outcome], Snapshot] | None,
    ) -> None:
        model = self._source = source if isinstance(source, Model) else open_model(source, options)
        self.options, self._build, self._deploy = options, build, deploy
        self.flag, self.target = options.budget_flag, load_target(options.target or "")
        if len(model.graph.inputs) - len(options.input_values) != 1:
            raise OnnxrepError(f"{self.flag} needs a model with one input; --input-value fixes the others")
        self._state = snapshot(model)
        self._totals = model.source_totals or totals(model, model.file_bytes, options.test_input_shapes)
        outcome, unfitted, seen, _ = self._run(None, None, None)
        said = len(unfitted.notes)
        samples = build.samples if build and build.samples is not None else read_samples(options, unfitted)
        self._notes, self.warnings = unfitted.notes[said:], list[str]()
        self.split = split_of(samples, options.seed or 0)
        if (count := self.split.different) < FEWEST_SAMPLES:
            raise OnnxrepError(f"{self.flag} needs at least {FEWEST_SAMPLES} different samples, and there are {count}")
        if count < ADVISED_SAMPLES:
            self.warnings.append(f"--calibrate has only {count} samples, so the loss is known only roughly")
        are_photographs = isinstance(samples, ImageSamples) or Exposure.of(
            samples, Samples(samples, range(count)), unfitted
        )
        self.frames = Frames(samples, image_input(unfitted)[1] - 1 if are_photographs else None)
        self.original = self._made(None, outcome, unfitted, seen, None)

    @property
    def is_rounded(self) -> bool:
        return self.options.prepares_int8

    def trial(self, sides: Sides | None, variant: Variant | None = None) -> Made:
        """In floats, and unchecked."""
        return self._made(sides, *self._run(sides, variant, None))

    def for_timing(self, sides: Sides | None, variant: Variant | None = None) -> Snapshot | None:
        """In 8 bits from a few samples, if the result runs so here. A step saves other times there than in floats."""
        if not self._deploy or self.target.backend_name not in ENGINES:
            return None
        few = self.split._replace(fitted=self.split.fitted[:TIMED_SAMPLES], held_out=self.split.held_out[:1])
        return self._deploy(self._run(sides, variant, few, verify=False)[0])

    def finished(self, sides: Sides | None, variant: Variant | None) -> Made:
        outcome, unfitted, seen, engine = self._run(sides, variant, self.split)
        deployed = self._deploy(outcome) if self._deploy else None
        if deployed:
            whole, start = load(deployed), ENGINES.get(self.target.backend_name)
            ends = [whole.graph.tensors()[each.name] for each in seen.graph.outputs if "nms" in whole.record]
            engine = (start or ENGINES["as-written"])(up_to(whole, ends) if ends else deployed)
        return self._made(sides, outcome, unfitted, seen, engine)._replace(deployed=deployed)

    def _made(self, sides: Sides | None, outcome: Outcome, unfitted: Model, seen: Model, engine: Engine | None) -> Made:
        sample = self.frames.at(sides)[0]
        subject = Subject(at_size_of(seen, sample), engine or ENGINES["onnxruntime"](snapshot(seen)), sides)
        return Made(outcome, unfitted, subject, sample, None)

    def _run(
        self, sides: Sides | None, variant: Variant | None, split: Split | None, **changes: Any
    ) -> tuple[Outcome, Model, Model, Engine | None]:
        """It is a trial without `split`. The engine is that of a simulation in 8 bits."""
        options = replace(self.options, **changes) if split else Options(**vars(self.options) | _FOR_TRIALS)
        options = replace(options, input_shapes=self._shapes(sides)) if sides else options
        source, model = self._source, open_model(self._state, options)  # type: ignore[arg-type]
        model.path, model.data_files, model.source_totals = source.path, source.data_files, self._totals
        said = [*source.notes, *(self._notes if split else ())]
        model.notes[:0] = [each.replace(self._fed_at(None), self._fed_at(sides)) for each in said] if split else said
        model.warnings[:0] = source.warnings
        models: list[Model] = []
        engines: list[Engine] = []

        def approximate(run: Run) -> None:
            models.append(load(snapshot(run.model)))
            if variant:
                apply_variant(run, variant)
            if sides and self.frames.sides:
                run.model.record.setdefault("original_size", list(self.frames.sides))

        def observe(run: Run) -> None:
            models.append(load(snapshot(run.model)))
            if run.options.prepares_int8 and not self._deploy:
                tensors, wide = run.model.graph.tensors(), run.report.int8.wide_tensors if run.report.int8 else []
                engines.append(run.simulation().runner([tensors[name] for name in wide]))

        steering = Steering(approximate, observe, (self.frames.at(sides), split) if split else None)
        outcome = run_pipeline(model, options, self._build if split else None, steering)
        return outcome, models[0], models[1], next(iter(engines), None)

    def _fed_at(self, sides: Sides | None) -> str:
        samples = self.frames.at(sides)
        return str(samples.form) if isinstance(samples, ImageSamples) else ""

    def _shapes(self, sides: Sides) -> dict[str, list[int]]:
        image, axis = image_input(self._source)
        batch, channels = (image.shape or ())[0] or DYNAMIC, (image.shape or ())[axis] or 0
        return {image.name: [batch, *sides, channels] if axis == 3 else [batch, channels, *sides]}

    @property
    def takes_image(self) -> bool:
        with suppress(OnnxrepError):
            return bool(self.frames.sides and image_input(self._source))
        return False
