"""The `--relu` stage of `fuse`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from math import inf, isfinite, nan

from onnxrep.errors import CannotCheck, TooMuchDrift
from onnxrep.fit.drift import DEFAULT_MAX_DRIFT, drift, undecoded_tensors
from onnxrep.fit.relu.prices import gate_is_cheapest_as_clip, saving, speed_up
from onnxrep.fit.samples import made_up_feeds
from onnxrep.graph import Kept, Snapshot, load, snapshot
from onnxrep.ops.activation import Activation, activations_in
from onnxrep.passes import absorb_hard_sigmoid, fold_constants, remove_no_ops, swap_to_relu
from onnxrep.report import Drift, Finding
from onnxrep.rewrite.context import Context
from onnxrep.rewrite.driver import Driver
from onnxrep.runtime.feeds import Feed, Inputs
from onnxrep.runtime.runner import Runner, require_runnable
from onnxrep.stages.run import Run
from onnxrep.targets.target import ANY_CHIP


def swap_activations(run: Run) -> None:
    """Check the exact steps so far, swap, and make the result the reference of later stages. Raises TooMuchDrift."""
    model, options, costs = run.model, run.options, run.driver.context.cost
    found = [each for graph in model.graphs() for each in activations_in(graph)]
    costly = [each for each in found if saving(each, costs)]
    if all(each.is_kept for each in costly):
        run.report.notes.append(f"--relu changed nothing: {_why_nothing(run, found, costly)}.")
        return
    limit = DEFAULT_MAX_DRIFT if options.max_drift is None else options.max_drift
    original, names, gain = snapshot(model), undecoded_tensors(model), speed_up(model.graph, costs)
    result = run.report.drift = Drift(nan, limit, 0, len(costly), "a plain swap", "random inputs")
    feeds = None
    if options.calibrate is None:
        _swap_plainly(run)
        if options.input_data is not None:
            result.measured_on = "--input-data"
    else:
        from onnxrep.stages.relu_fit import swap_and_fit

        feeds = swap_and_fit(run, result, names, [each for each in costly if not each.is_kept])
    swapped = [each for each in costly if each.nodes[0].dead]
    absorb_swapped_gates(run, costly)
    run.rebase()
    result.swapped, result.speed_up = len(swapped), gain(swapped) if gain else None
    if all(each.source.size for each in costly):
        result.elements = sum(each.source.size or 0 for each in swapped) / sum(each.source.size or 0 for each in costly)
    try:
        result.drift = _measure(run, original, names, feeds)
    except CannotCheck as error:
        if result.limit < inf:
            raise CannotCheck(f"cannot measure the drift of --relu (--max-drift inf does without): {error}") from None
        run.report.warnings.append(f"The drift from the original could not be measured: {error}")
        run.report.notes.append(Finding(_in_words(run, result, swapped)))
        return
    bound = f" (limit {result.limit:g})" * (result.limit < inf)
    figure = f"Drift from the original: {result.drift:.3g} on {result.measured_on}{bound}."
    run.report.notes.append(Finding(f"{_in_words(run, result, swapped)} {figure}"))
    if not (isfinite(result.drift) and result.drift <= result.limit):
        raise TooMuchDrift(_refusal(result, options.calibrate is not None), run.summarise())


def absorb_swapped_gates(run: Run, found: Iterable[Activation]) -> None:
    """`found` are from before the swap."""
    has_gate = any(each.kind == "Sigmoid" and each.nodes[0].dead for each in found)
    if has_gate and gate_is_cheapest_as_clip(run.driver.context.cost):
        run.driver.run([absorb_hard_sigmoid])


def _in_words(run: Run, result: Drift, swapped: list[Activation]) -> str:
    forms = "Relu" + " or a hard gate" * any(each.kind == "Sigmoid" for each in swapped)
    share = "" if result.elements is None else f", with {result.elements:.0%} of their elements"
    text = f"Swapped {result.swapped} of {result.activations} activations for {forms}{share}, by {result.method}."
    if result.speed_up is None:
        return text
    return f"{text} By the prices of {run.driver.context.target.name}, it runs {result.speed_up:.2f} times as fast."


def _why_nothing(run: Run, found: list[Activation], costly: list[Activation]) -> str:
    if not costly and any(each.stand_in == "Relu" for each in found):
        return f"on {run.driver.context.target.name}, Relu is no faster than the model's activations"
    if not costly:
        return "the model has no SiLU, HardSwish, Mish, GELU, ReLU6 or LeakyRelu"
    if all(each.output.kept is Kept.EXACT for each in costly):
        return f"an earlier --relu kept {len(costly)} activations exact; start from the export"
    return f"onnxrep 0.1.0 kept {len(costly)} activations, for --max-drift or for a target; start from the export"


def _swap_plainly(run: Run) -> None:
    """Swap, and check against the source in which nothing but the activations is rewritten."""
    run.driver.run([swap_to_relu])
    if run.reference is not None:
        source = load(run.reference)
        driver = Driver(source, Context(replace(ANY_CHIP, costs=run.driver.context.cost)))
        driver.run([fold_constants, remove_no_ops, swap_to_relu])
        run.reference = snapshot(source)
        run.check()


def _measure(run: Run, original: Snapshot, names: list[str], feeds: Iterable[Feed] | None) -> float:
    require_runnable(run.model)
    before, after = Runner(original, names), Runner(snapshot(run.model), names)
    if feeds is None:
        feeds = made_up_feeds(
            before, Inputs.for_model(run.model, run.options.test_input_shapes, run.options.input_data)
        )
    return drift(((before(feed), after(feed)) for feed in feeds), names)


def _refusal(result: Drift, calibrated: bool) -> str:
    if not isfinite(result.drift):
        advice = "" if calibrated else "; give real inputs with --calibrate DIR or --input-data"
        return f"the drift of --relu is not finite: the outputs hold NaN or infinity, or have no spread{advice}"
    remedy = (
        "Give more images or a longer --budget" if calibrated else "Fit it to unlabelled images with --calibrate DIR"
    )
    return (
        f"--relu moves the outputs by {result.drift:.3g} of their spread, past the limit of {result.limit:g}. "
        f"{remedy}, or pass --max-drift inf if you will fine-tune the result"
    )
