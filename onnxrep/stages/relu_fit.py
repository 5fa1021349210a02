"""`--relu --calibrate`: from the user's samples and options to a fitted model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from math import inf
from time import monotonic

import numpy as np

from onnxrep.errors import CannotCheck, OnnxrepError, Refusal
from onnxrep.extras import install_hint
from onnxrep.fit.network import Network, Variant
from onnxrep.fit.relu.search import Distil, Search
from onnxrep.fit.samples import Samples, split
from onnxrep.graph import Kept, Model
from onnxrep.ops.activation import Activation
from onnxrep.passes import fit_weights, fold_constants, swap_to_relu
from onnxrep.runtime.calibration import samples_for
from onnxrep.runtime.feeds import Feed
from onnxrep.stages.run import Run

DEFAULT_BUDGET = 10.0  # minutes
GOOD_ENOUGH = 0.05  # a drift that is not worth distilling unless a budget is given
LEAST_SQUARES_SHARE = 0.4  # of the budget, when distillation follows
ADVISED_SAMPLES = 100


def swap_and_fit(run: Run, ends: Sequence[str], limit: float) -> tuple[str, Iterable[Feed], str]:
    """Edit the model. Returns the method, the feeds that were not fitted, and what they are in words."""
    started, model, options = monotonic(), run.model, run.options
    assert options.calibrate is not None
    if options.budget == inf:
        raise OnnxrepError("--budget must be finite: distillation takes all of it")
    samples = samples_for(options, model)
    fitted, held_out = split(samples)
    if (count := len(fitted) + len(held_out)) < ADVISED_SAMPLES:
        model.warnings.append(
            f"--calibrate has only {count} samples, so the fit is weak and its drift is a rough figure."
        )
    network = Network(model, fitted[0].shape, ends, [fold_constants])
    _require_finite(network, held_out)
    variant, method = Variant(), "a plain swap"
    if network.activations:
        with np.errstate(all="ignore"):
            search = _search(run, Search(network, fitted, held_out, limit), started)
        variant = search.best.variant
        method = f"least squares{' and distillation' * search.best.distilled} on {len(fitted):,} samples"
    found = (node for graph in model.graphs() for node in graph.nodes if Activation.at(node))
    if limit < inf:
        run.driver.keep([node.output for node in found if node.output.name not in variant.swapped], Kept.EXACT)
    run.driver.run([fit_weights, swap_to_relu], fitted=variant.weights)
    return method, held_out.feeds(network.input), f"{len(held_out):,} samples that were not fitted"


def _require_finite(network: Network, samples: Samples) -> None:
    try:
        outputs = network.runner(Variant(), network.ends)(next(samples.feeds(network.input)))
    except CannotCheck as error:
        raise CannotCheck(f"onnxruntime cannot run the model on the samples of --calibrate: {error}") from None
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise OnnxrepError(
            "the model gives NaN or infinity on the samples of --calibrate; check --mean, --std and --pixel-range"
        )


def _search(run: Run, search: Search, started: float) -> Search:
    budget = run.options.budget
    seconds = 60 * (budget or DEFAULT_BUDGET)
    satisfied = budget is None and search.is_complete and search.best.drift <= GOOD_ENOUGH
    distil = None if satisfied or budget == 0 else _distiller(run.model, search)
    search.narrow(started + seconds * (LEAST_SQUARES_SHARE if distil else 1))
    if distil:
        search.distil(distil, started + seconds)
    return search


def _distiller(model: Model, search: Search) -> Distil | None:
    if find_spec("torch") is None:
        model.notes.append(f"Distillation would lower the drift, but needs torch; {install_hint('distil')}")
        return None
    from onnxrep.fit.distil.distiller import Distiller

    try:
        return Distiller(search.network, search.fitted)
    except Refusal as refusal:
        model.warnings.append(f"The fit is by least squares alone, because {refusal}.")
        return None
