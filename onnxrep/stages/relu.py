"""The `--relu` stage of `fuse`."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf, isfinite, nan

from onnxrep.errors import CannotCheck, TooMuchDrift
from onnxrep.fit.drift import drift, undecoded_tensors
from onnxrep.fit.samples import made_up_feeds
from onnxrep.graph import Kept, Node, Snapshot, load, snapshot
from onnxrep.ops.activation import Activation, is_swappable
from onnxrep.passes import fold_constants, remove_no_ops, swap_to_relu
from onnxrep.report import Drift
from onnxrep.rewrite.driver import Driver
from onnxrep.runtime.feeds import Feed, Inputs
from onnxrep.runtime.runner import Runner, require_runnable
from onnxrep.stages.run import Run

DEFAULT_MAX_DRIFT = 0.05


def swap_activations(run: Run) -> None:
    """Check the exact steps so far, swap, and make the result the reference of later stages. Raises TooMuchDrift."""
    model, options = run.model, run.options
    found = [node for graph in model.graphs() for node in graph.nodes if Activation.at(node)]
    if not any(map(is_swappable, found)):
        run.report.notes.append(f"--relu changed nothing: {_why_nothing(found)}.")
        return
    limit = DEFAULT_MAX_DRIFT if options.max_drift is None else options.max_drift
    original, names = snapshot(model), undecoded_tensors(model)
    if options.calibrate is None:
        _swap_plainly(run)
        method, feeds = "a plain swap", None
        measured_on = "random inputs" if options.input_data is None else "--input-data"
    else:
        from onnxrep.stages.relu_fit import swap_and_fit

        method, feeds, measured_on = swap_and_fit(run, names, limit)
    run.rebase()
    result = run.report.drift = Drift(nan, limit, sum(node.dead for node in found), len(found), method, measured_on)
    swapped = f"Swapped {result.swapped} of {result.activations} activations for Relu, by {method}."
    try:
        result.drift = _measure(run, original, names, feeds)
    except CannotCheck as error:
        if limit < inf:
            raise CannotCheck(f"cannot measure the drift of --relu (--max-drift inf does without): {error}") from None
        run.report.notes.append(swapped)
        run.report.warnings.append(f"The drift from the original could not be measured: {error}")
    else:
        figure = f"Drift from the original: {result.drift:.3g} on {measured_on} (limit {limit:g})."
        run.report.notes.append(f"{swapped} {figure}")
        if not (isfinite(result.drift) and result.drift <= limit):
            raise TooMuchDrift(_refusal(result, options.calibrate is not None), run.summarise())


def _why_nothing(found: list[Node]) -> str:
    if not found:
        return "the model has no SiLU or LeakyRelu"
    if all(node.output.kept is Kept.EXACT for node in found):
        return f"an earlier --max-drift kept {len(found)} activations exact"
    return f"onnxrep 0.1.0 kept {len(found)} activations, for --max-drift or for a target; start from the export"


def _swap_plainly(run: Run) -> None:
    """Swap, and check against the source in which nothing but the activations is rewritten."""
    run.driver.run([swap_to_relu])
    if run.reference is not None:
        source = load(run.reference)
        Driver(source).run([fold_constants, remove_no_ops, swap_to_relu])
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
