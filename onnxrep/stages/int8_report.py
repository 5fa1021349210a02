"""Saying what 8 bits cost, by the agreement of a simulation with the float model."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnxrep.fit.agreement import Agreement, Baseline
from onnxrep.fit.int8.calibrated import Calibrated
from onnxrep.fit.int8.data import Data
from onnxrep.graph import Tensor
from onnxrep.report import Int8
from onnxrep.stages.run import Run

RUINED, HARMED_IN_FLOAT = 0.25, 0.05  # losses of agreement
NAMED = 4  # of the wide tensors


def report_start(run: Run, calibrated: Calibrated, baseline: Baseline, data: Data) -> None:
    before = _simulated(calibrated, baseline)
    run.report.int8 = Int8(before.measure, before.samples, data.holds_out, before.value, before.value)


def report_result(run: Run, calibrated: Calibrated, baseline: Baseline, data: Data, fitted: Sequence[str] = ()) -> None:
    """`fitted` are the steps that were not exact, in words."""
    report, result, after = run.report, run.report.int8, _simulated(calibrated, baseline)
    assert result is not None
    result.after, before = after.value, Agreement(after.measure, result.before, after.samples)
    if fitted:
        in_float = baseline.agreement(run.model)
        result.in_float = in_float.value
        report.notes.append(
            f"For INT8, {', '.join(fitted)}. That is not exact, and no part of the check: "
            f"against {'the model with Relu' if report.drift else 'the source'}, the float result has {in_float}."
        )
        if not in_float.loss <= HARMED_IN_FLOAT:
            report.warnings.append(
                f"--int8 moved the float model, to {in_float}; give it more samples, or use --int8-friendly"
            )
    unseen = "that were not fitted" if data.holds_out else "that were fitted too, for want of more"
    report.notes.append(f"In simulated INT8, the result has {after} {unseen}; before, {before.figure}.")
    if not after.loss <= RUINED:
        remedy = "Keep its wide tensors, or all of it, in 16 bits" if run.options.int8 else "--int8 does more"
        report.warnings.append(f"8 bits will still ruin this model: in simulation it has {after}. {remedy}.")


def report_wide(run: Run, calibrated: Calibrated, baseline: Baseline, wide: Sequence[Tensor], share: float) -> None:
    result = run.report.int8
    if not wide or result is None:
        return
    mixed = _simulated(calibrated, baseline, set(wide))
    result.wide_tensors, result.wide_share, result.with_wide = [tensor.name for tensor in wide], share, mixed.value
    more = f" and {len(wide) - NAMED} more, which --json lists" if len(wide) > NAMED else ""
    run.report.notes.append(
        f"That becomes {mixed.figure} with {share:.1%} of the arithmetic in 16 bits, around "
        f"{', '.join(map(repr, result.wide_tensors[:NAMED]))}{more}."
    )


def _simulated(calibrated: Calibrated, baseline: Baseline, wide: Collection[Tensor] = ()) -> Agreement:
    runner, name = calibrated.simulation(wide), calibrated.model.graph.inputs[0].name
    return baseline.agreement(lambda batch: runner({name: batch}))
