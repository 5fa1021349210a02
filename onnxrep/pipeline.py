"""The stages of `fuse`, in their fixed order. One that is not asked for is not even imported."""

from __future__ import annotations

from typing import NamedTuple

from onnxrep.errors import IllegalNodes
from onnxrep.graph import Model, ModelSource, Snapshot, load, snapshot
from onnxrep.int8.centre_taps import warn_of_extreme_centres
from onnxrep.interface import keep_outputs
from onnxrep.options import Options
from onnxrep.passes import DEFAULT
from onnxrep.preprocess import Preprocessing, insert_preprocessing
from onnxrep.recovery import Stage, run_exactly
from onnxrep.report import Report
from onnxrep.rules import Phase
from onnxrep.run import Run
from onnxrep.training import to_inference


class Outcome(NamedTuple):
    model: Model
    result: Snapshot
    report: Report


def run_pipeline(source: ModelSource, options: Options) -> Outcome:
    preprocessing = Preprocessing.asked(options)
    if options.target is not None:
        from onnxrep.targets import load_target

        target = load_target(options.target)
    run = Run(load(source, options.input_shapes), options)
    own = run.select.own

    def shape(model: Model) -> None:
        to_inference(model)
        if options.outputs:
            keep_outputs(model, options.outputs)
        if options.cut_head:
            from onnxrep.heads import cut_head

            cut_head(model, options.anchors)
        if preprocessing:
            insert_preprocessing(model, preprocessing)

    def merge(run: Run) -> None:
        run.apply([*DEFAULT, *(each for each in own if each.exact and each.phase <= Phase.MERGE)])
        if not options.int8_friendly:
            warn_of_extreme_centres(run.model, run.driver.blocks)

    run.begin(shape)
    exact: list[Stage] = [merge]
    if approximations := run.select([each for each in own if not each.exact]):
        run_exactly(run, exact)
        run.apply(approximations)
        run.rebase()
        names = ", ".join(each.name for each in approximations)
        run.model.notes.append(f"Not checked, as they are approximate: {names}.")
        exact = []
    if options.relu:
        from onnxrep.relu import swap_activations

        run_exactly(run, exact)
        swap_activations(run)
        exact = [lambda run: run.apply(DEFAULT)]  # a scale can pass a Relu, where it could not pass a SiLU
    if options.int8_friendly:
        from onnxrep.int8.remedies import make_int8_friendly

        exact.append(make_int8_friendly)
    exact.append(lambda run: run.apply([each for each in own if each.exact and each.phase > Phase.MERGE]))
    if options.target is not None:
        from onnxrep.targets.lowering import lower

        exact += [lambda run: lower(run, target), _require_legal]
    run_exactly(run, exact)
    result = run.checked or snapshot(run.model)
    return Outcome(run.model, result, run.summarise(result))


def _require_legal(run: Run) -> None:
    if run.report.illegal and not run.options.allow_illegal and run.driver.most_steps is None:
        hints = {entry.hint for entry in run.report.illegal}
        advice = f"{hints.pop()}, or " if len(hints) == 1 and all(hints) else ""
        advice += "--allow-illegal writes the model anyway"
        raise IllegalNodes(f"the target cannot run {len(run.report.illegal)} of the nodes; {advice}", run.summarise())
