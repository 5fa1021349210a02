"""Where a search over whole runs takes part in one."""

from __future__ import annotations

from onnxrep.errors import Refusal
from onnxrep.fit.network import Variant
from onnxrep.graph import Kept
from onnxrep.ops.activation import activations_in
from onnxrep.passes import fit_weights, reduce_rank, swap_to_relu
from onnxrep.stages.relu import absorb_swapped_gates
from onnxrep.stages.run import Run


def approximate(run: Run) -> None:
    assert run.steering
    run.steering.approximate(run)


def observe(run: Run) -> None:
    assert run.steering
    run.steering.observe(run)


def apply_variant(run: Run, variant: Variant) -> None:
    """It may have been fitted at another size. Raises Refusal if the graph has other layers at this one."""
    tensors = run.model.graph.tensors()
    for name, weights in variant.weights.items():
        if name not in tensors or len(weights.bias) not in (tensors[name].shape or ()):
            raise Refusal(f"there is no layer {name!r}")
    found = [each for graph in run.model.graphs() for each in activations_in(graph)]
    if missing := variant.swapped - {each.output.name for each in found}:
        raise Refusal(f"there is no activation {min(missing)!r}")
    others = {each.output: each.output.kept for each in found if each.output.name not in variant.swapped}
    run.driver.keep(others, Kept.EXACT)
    run.driver.run([fit_weights, swap_to_relu], fitted=variant.weights)
    run.driver.run([reduce_rank], fitted=variant.ranks)
    run.driver.forget_refusals(swap_to_relu)
    for tensor, reason in others.items():  # a later search is free to take them
        tensor.kept = reason
    absorb_swapped_gates(run, found)
    run.rebase()
