"""Rewriting a model until its target can run it, as far as that is exact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module

from onnxrep.driver import Driver
from onnxrep.errors import Refusal
from onnxrep.graph import Draft, Model, Node
from onnxrep.graph.infer import infer_graph
from onnxrep.passes import DEFAULT, fold_constants, fold_norms
from onnxrep.regions import LIFTED_OPS, SUM_OPS
from onnxrep.rules import Pass, Phase
from onnxrep.run import Run
from onnxrep.targets.legality import illegal_nodes
from onnxrep.targets.rule import Lowering, Result
from onnxrep.targets.target import Target

# Those that absorb several nodes come before those that would lower each one alone.
_ORDER = (
    *("lower_products", "move_channels_first"),
    *("lower_shuffles", "drop_expands", "pad_inside_pools", "slices_to_split", "lower_reductions", "lower_reshapes"),
    *("lower_average_pool", "lower_resize", "lower_pad", "lower_to_conv", "lower_max_pool", "split_to_slices"),
    *("lower_transpose", "lower_log_softmax", "lower_activations", "lower_bounds", "lower_arithmetic"),
    *("lower_conv_1d", "spread_broadcasts", "even_padding", "join_groups"),
)
LOWERINGS: list[Pass] = [getattr(import_module(f"onnxrep.passes.{name}"), name) for name in _ORDER]
_MERGEABLE = LIFTED_OPS | SUM_OPS | {"Concat"}


def lower(run: Run, target: Target) -> None:
    """Lower the run's model, and put what stays illegal into its report."""
    model, graph = run.model, run.model.graph
    original = set(graph.nodes)
    selected = run.select(LOWERINGS)
    refusals = _lower(run.driver, run.apply, selected, target)
    for node in graph.nodes:
        if node not in original and node.op in _MERGEABLE:
            node.output.kept = True
    for each in (each for each in LOWERINGS if each not in selected):
        stranded = (n for n in graph.nodes if any(_mends(each, n, key) for key in target.objections(n)))
        refusals |= dict.fromkeys(stranded, f"--only or --skip leaves out {each.name}")
    run.report.illegal = illegal_nodes(model, target, refusals, partial(_lower_a_copy, run, target))
    if not run.report.illegal:
        model.notes.append(f"Lowered for {target.name}: every node is legal.")
    if count := sum(map(_is_silu, graph.nodes)):
        model.notes.append(
            f"Kept {count} SiLU exact, as Sigmoid and Mul. --relu makes each one layer, but is not exact."
        )


def _lower(
    driver: Driver, apply: Callable[[Sequence[Pass]], None], selected: Sequence[Pass], target: Target
) -> dict[Node, str]:
    """Returns why nodes could not be lowered."""
    graph = driver.model.graph
    refusals: dict[Node, str] = {}
    passes = [replace(each, rewrite=partial(_attempt, each, target, refusals)) for each in selected]
    while any(map(target.objections, graph.nodes)):
        rewrites = driver.rewrites.total()
        apply(passes)
        if driver.rewrites.total() == rewrites:
            break
        infer_graph(graph)  # sizes that were computed at run time may be known now
        apply([fold_constants, fold_norms])
    return refusals


def _lower_a_copy(run: Run, target: Target, copy: Model) -> None:
    driver = Driver(copy)
    driver.run(run.select([each for each in DEFAULT if each.phase == Phase.CLEAN]))
    _lower(driver, lambda passes: driver.run(run.select(passes)), run.select(LOWERINGS), target)


def _attempt(each: Pass, target: Target, refusals: dict[Node, str], node: Node, new: Draft) -> Result:
    """A refusal is kept for the list of illegal nodes, so that the report does not give it twice."""
    assert isinstance(each.rewrite, Lowering)
    if node.graph is not node.graph.model.graph:
        return None
    try:
        result = each.rewrite(node, new, target)
        for drafted in new.nodes if result is not None else ():
            for key, reason in target.objections(drafted).items():
                if drafted.op == node.op and _mends(each, drafted, key):
                    raise Refusal(reason)
                if not any(_mends(other, drafted, key) for other in LOWERINGS):
                    raise Refusal(f"the {drafted.op} to replace it would be illegal too: {reason}")
    except Refusal as refusal:
        refusals.setdefault(node, str(refusal))
        return None
    return result


def _mends(each: Pass, node: Node, key: str) -> bool:
    return isinstance(each.rewrite, Lowering) and node.op in (each.ops or ()) and key in each.rewrite.mends


def _is_silu(node: Node) -> bool:
    user = node.output.sole_user if node.op == "Sigmoid" else None
    return user is not None and user.op == "Mul" and node.inputs[0] in user.inputs
