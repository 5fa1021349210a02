"""The fitted steps of `--int8`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxrep.fit.agreement import Baseline
from onnxrep.fit.drift import drift, undecoded_tensors
from onnxrep.fit.int8.bounds import Bounds, Outliers
from onnxrep.fit.int8.calibrated import Calibrated
from onnxrep.fit.int8.data import Data
from onnxrep.fit.int8.equalize import clips_from_zero, scales_through_bounds
from onnxrep.fit.int8.rounding import rounded_weights
from onnxrep.fit.int8.settle import settled_scales
from onnxrep.fit.int8.survey import survey
from onnxrep.fit.int8.wide import wide_tensors
from onnxrep.graph import Model, Tensor, load, snapshot
from onnxrep.passes import bound_outliers, equalize_channels, fit_weights
from onnxrep.rewrite.driver import Driver
from onnxrep.rewrite.rule import Pass
from onnxrep.runtime.runner import Runner
from onnxrep.stages.int8 import calibration_data, can_clip, quantizer_of, rescale, tolerated
from onnxrep.stages.int8_report import report_result, report_wide
from onnxrep.stages.run import Run

MOST_TRIED, MOST_FOR_ROUNDING = 64, 128  # samples
CAUTIONS = (4, 16, 64)  # what is cut off harms the float model too, and is too rare to be measured well
CLIP_WORTH = 8  # a Clip that is a layer of its own must save the tolerated harm for an eighth more traffic
SETTLING_CAUTION = 4  # times more, since each channel is then judged on its own few outliers
MOST_DRIFT = 0.07  # of the float model, by each of bounding and rounding


def fit_int8(run: Run) -> None:
    """Scale through bounds, cut off outliers, put the weights on their grid, and say what 8 bits now cost."""
    model, data, quantizer = run.model, calibration_data(run), quantizer_of(run)
    baseline, calibrated = Baseline(model, data.held_out), Calibrated(model, quantizer, *data.feeds())
    feeds, steps = data.surveyed(model), []
    may_lift = run.select([equalize_channels]) and clips_from_zero(calibrated)
    found = survey(model, calibrated.extremes, feeds if may_lift else feeds[:1])  # else only for the sizes
    if may_lift and (scales := scales_through_bounds(calibrated, found)):
        rescale(run, scales, again=True)
        calibrated = Calibrated(model, quantizer, *data.feeds())
        steps.append("scaled channels through their Clips")
    harms, bounded = _bound(run, calibrated, Outliers(calibrated, found, feeds, CLIP_WORTH * tolerated(run)), data)
    if bounded:
        steps.append(f"bounded {bounded} tensors")
    if run.select([fit_weights]) and (weights := rounded_weights(model, quantizer, *data.feeds(MOST_FOR_ROUNDING))):
        if _is_mild(model, _FloatModel(model, data), fit_weights, weights):
            run.driver.run([fit_weights], fitted=weights)
            steps.append(f"put the weights of {len(weights)} layers on their grid")
        else:
            model.notes.append("For INT8, left the weights off their grid, since that would harm the float model.")
    run.rebase()
    calibrated = Calibrated(model, quantizer, *data.feeds())
    report_result(run, calibrated, baseline, data, steps)
    report_wide(run, calibrated, baseline, *wide_tensors(calibrated, harms))


def _bound(run: Run, calibrated: Calibrated, outliers: Outliers, data: Data) -> tuple[Mapping[Tensor, float], int]:
    """Returns the harm that rounding will do to each tensor, and how many were bounded."""
    if not run.select([bound_outliers]) or not can_clip(run):
        return outliers.rounding, 0
    original, model = _FloatModel(run.model, data), run.model
    for caution in CAUTIONS:
        bounds, harms = outliers.bounds(caution)
        if _is_mild(model, original, bound_outliers, _by_name(bounds)):
            break
    else:
        return outliers.rounding, 0
    if run.select([equalize_channels]):
        scales, bounds = settled_scales(calibrated, bounds, harms, SETTLING_CAUTION * caution, data.surveyed(model))
        rescale(run, scales, again=True)
    run.driver.run([bound_outliers], fitted=_by_name(bounds))
    return harms, len(bounds)


def _by_name(bounds: Bounds) -> dict[str, tuple[float, float]]:
    return {tensor.name: each for tensor, each in bounds.items()}


class _FloatModel:
    """The model's ends on the fitted samples, as it is now."""

    def __init__(self, model: Model, data: Data) -> None:
        self._ends, self._data = undecoded_tensors(model), data
        self._runner = self._open(model)

    def _open(self, model: Model) -> Runner:
        return Runner(snapshot(model), self._ends, optimization="all")

    def drift_of(self, other: Model) -> float:
        runner = self._open(other)
        return drift(((self._runner(feed), runner(feed)) for feed in self._data.feeds(MOST_TRIED)[0]), self._ends)


def _is_mild(model: Model, original: _FloatModel, step: Pass, fitted: Mapping[str, Any]) -> bool:
    Driver(trial := load(snapshot(model))).run([step], fitted=fitted)
    return original.drift_of(trial) <= MOST_DRIFT
