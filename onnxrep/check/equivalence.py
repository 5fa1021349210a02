"""The check: both models run on the same inputs, and their outputs and rewritten regions are compared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxrep.check.compare import HALF_TOLERANCE, SIGMOID_JITTER, SINGLE_TOLERANCE, Gap, gap
from onnxrep.check.feeds import Feed, Inputs
from onnxrep.check.runner import Runner, computed
from onnxrep.errors import CannotCheck
from onnxrep.graph import FLOATS, Model, Node, Snapshot
from onnxrep.graph.infer import RANDOM_OPS
from onnxrep.report import Check, Difference

# A rounding error in their input can flip their result, after which right models part ways.
_DISCONTINUOUS = RANDOM_OPS | {
    *("TopK", "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "NonZero", "Unique"),
    *("Sign", "Round", "Floor", "Ceil"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "QuantizeLinear", "DynamicQuantizeLinear"),
    *("ThresholdedRelu", "Shrink", "Mod"),
}
LARGEST_TENSOR, LARGEST_EXPANSION = 4 << 30, 1 << 30
_MOST_PROBES = 2048
_MOST_PROBED_BYTES = 2 << 30


@dataclass
class Watch:
    """What to compare, in execution order."""

    tensors: dict[str, str | None] = field(default_factory=dict)  # name: the pass that made it
    choices: list[str] = field(default_factory=list)  # outputs of discontinuous operators
    tolerance: float = SINGLE_TOLERANCE
    jitter: float = 0.0


def is_discontinuous(node: Node) -> bool:
    if node.op in RANDOM_OPS:
        return True
    truncates = node.op == "Cast" and node.output.dtype not in FLOATS
    reads_floats = any(tensor.dtype in FLOATS and not tensor.is_constant for tensor in node.inputs)
    return (truncates or node.op in _DISCONTINUOUS or (node.op == "MaxPool" and len(node.outputs) > 1)) and reads_floats


def watch_list(model: Model) -> Watch:
    """The outputs of a rewritten model's regions, and what surrounds its discontinuous operators."""
    watch, regions, around = Watch(), [], set()
    for node in model.graph.nodes:
        inner = [n for body in node.bodies for graph in body.with_bodies() for n in graph.nodes]
        made_by = next((n.made_by for n in (node, *inner) if n.made_by), None)
        if made_by:
            regions += [tensor for tensor in node.outputs if tensor.name and tensor.dtype in FLOATS]
        if is_discontinuous(node):
            around |= {tensor.name for tensor in node.inputs if not tensor.is_constant}
            watch.choices += [tensor.name for tensor in node.outputs if tensor.name]
        watch.tensors |= dict.fromkeys((tensor.name for tensor in node.outputs), made_by)
    # Past these bounds every n-th region is compared; an error in one between still shows in the next.
    step = 1 + max(len(regions) // _MOST_PROBES, sum(t.nbytes or 0 for t in regions) // _MOST_PROBED_BYTES)
    wanted = around | {tensor.name for tensor in (*regions[::step], *model.graph.outputs)}
    watch.tensors = {name: made_by for name, made_by in watch.tensors.items() if name and name in wanted}
    nodes = [node for graph in model.graphs() for node in graph.nodes]
    if any(t.dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16) for node in nodes for t in node.outputs):
        watch.tolerance = HALF_TOLERANCE
    if any(node.op == "Sigmoid" for node in nodes):
        watch.jitter = SIGMOID_JITTER
    return watch


def require_runnable(model: Model) -> None:
    """Refuse at once what would exhaust the memory in onnxruntime."""
    for node in (node for graph in model.graphs() for node in graph.nodes):
        expands = all(tensor.is_constant or not tensor.name for tensor in node.inputs)
        for tensor in node.outputs:
            if (size := tensor.nbytes or 0) >= (LARGEST_EXPANSION if expands else LARGEST_TENSOR):
                raise CannotCheck(f"the tensor {tensor.name!r} would take {size / 2**30:,.1f} GB")


def check(
    source: Snapshot,
    result: Snapshot,
    watch: Watch,
    inputs: Inputs,
    tolerance: float | None = None,
    names: tuple[str, str] = ("the source", "the result"),
) -> Check:
    """Compare the outputs, by position, and the watched tensors that both models have. Raises CannotCheck."""
    comparison = _Comparison(source, result, watch, watch.tolerance if tolerance is None else tolerance, names)
    for feeds in inputs.rounds(comparison.reference.inputs):
        accepted = comparison.first_accepted(feeds)
        if accepted:
            comparison.run(*accepted)
        if comparison.outcome.mismatch:
            return comparison.outcome
    return comparison.conclude()


class _Comparison:
    def __init__(
        self, source: Snapshot, result: Snapshot, watch: Watch, tolerance: float, names: Sequence[str]
    ) -> None:
        self.result, self.watch, self.names = result, watch, names
        known = {name for node in source.skeleton.graph.node for name in node.output}
        self.outputs = {b.name: a.name for a, b in zip(source.skeleton.graph.output, result.skeleton.graph.output)}
        self.probes = [name for name in watch.tensors if name in known]
        self.choices = [name for name in watch.choices if name in known]
        self.pairs = {name: name for name in self.probes} | self.outputs
        try:
            self.reference = Runner(source, [*self.probes, *self.choices], once=True)
        except CannotCheck as error:
            raise CannotCheck(f"onnxruntime cannot load {names[0]}: {error}") from None
        self.candidate: Runner | None = None
        self.finite: set[str] = set()
        self.outcome = Check(tolerance)

    def first_accepted(self, feeds: Iterator[Feed]) -> tuple[Feed, dict[str, Any]] | None:
        errors = []
        for feed in feeds:
            try:
                return feed, self.reference(feed)
            except CannotCheck as error:
                errors.append(error)
        if errors and not self.outcome.input_shapes:
            hint = "if it needs certain inputs, give --test-input-shape or --input-data"
            raise CannotCheck(f"onnxruntime cannot run {self.names[0]} ({hint}): {errors[0]}")
        if errors:
            self.outcome.notes.append("The model accepted no second input size, so it was checked at one.")
        return None

    def run(self, feed: Feed, expected: Mapping[str, Any]) -> None:
        outcome, single = self.outcome, self.reference.single
        outcome.input_shapes.append({name: list(np.shape(value)) for name, value in feed.items()})
        try:
            self.candidate = self.candidate or Runner(self.result, self.probes, single=single, once=True)
            feed = {mine.name: feed[theirs.name] for mine, theirs in self._input_pairs(self.candidate)}
            gaps = self._gaps(expected, self.candidate(feed))
            fed = {name: expected[name] for name in self.choices}
            if fed and any(found.relative > outcome.tolerance for found in gaps.values()):
                gaps = self._gaps(expected, Runner(self.result, self.probes, fed, single, once=True)(feed | fed))
                outcome.notes.append("Choices that rounding or chance can flip, such as TopK's, were held equal.")
            if any(found.relative > outcome.tolerance for found in gaps.values()):
                gaps |= self._gaps_of_each_region(expected, feed, gaps)
        except CannotCheck as error:
            if self.reference.restamped and self.candidate is None:
                raise CannotCheck(f"onnxruntime cannot load {self.names[1]}, as its opset is too new for it") from None
            outcome.mismatch = Difference("", None, f"onnxruntime cannot run {self.names[1]}: {error}")
            return
        self.finite |= {name for name, found in gaps.items() if found.compared}
        outcome.max_absolute = max(outcome.max_absolute, *(found.absolute for found in gaps.values()))
        outcome.max_relative = max(outcome.max_relative, *(found.relative for found in gaps.values()))
        outcome.tensors = len(self.finite)
        for name, found in gaps.items():
            if found.relative > outcome.tolerance:
                outcome.mismatch = Difference(name, self._blame(name), _describe(found, outcome.tolerance))
                return

    def _gaps_of_each_region(self, expected: Mapping[str, Any], feed: Feed, gaps: Mapping[str, Gap]) -> dict[str, Gap]:
        """Rounding adds up through a deep network, so an inner tensor is judged on the source's own values before it.

        The outputs are still judged from end to end.
        """
        inner = [name for name in self.probes if self.watch.tensors[name] and name not in self.outputs]
        if not inner or not all(np.isfinite(found.absolute) for found in gaps.values()):
            return {}
        fed = {name: expected[name] for name in (*inner, *self.choices)}
        actual = Runner(self.result, list(map(computed, inner)), fed, self.reference.single, once=True)(feed | fed)
        alone = {name: gap(expected[name], actual[computed(name)], jitter=self.watch.jitter) for name in inner}
        at_end = [gap(expected[a], actual[b], True, self.watch.jitter) for b, a in self.outputs.items()]
        if max(found.relative for found in (*alone.values(), *at_end)) <= self.outcome.tolerance:
            self.outcome.notes.append("This network amplifies rounding; each rewritten region on its own agrees.")
        return alone

    def _input_pairs(self, candidate: Runner) -> Iterator[tuple[Any, Any]]:
        theirs = {info.name: info for info in self.reference.inputs}
        same_names = theirs.keys() == {info.name for info in candidate.inputs}
        return zip(
            candidate.inputs, [theirs[info.name] for info in candidate.inputs] if same_names else theirs.values()
        )

    def _gaps(self, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> dict[str, Gap]:
        jitter = self.watch.jitter
        return {b: gap(expected[a], actual[b], b in self.outputs, jitter) for b, a in self.pairs.items()}

    def _blame(self, name: str) -> str | None:
        """The pass that made the tensor, or else the nearest rewritten one before it."""
        passes = list(self.watch.tensors.values())
        upto = list(self.watch.tensors).index(name) + 1 if name in self.watch.tensors else len(passes)
        return next((made_by for made_by in reversed(passes[:upto]) if made_by), None)

    def conclude(self) -> Check:
        outcome = self.outcome
        regions = [name for name in self.probes if self.watch.tensors[name]]
        blank = [name for name in regions if name not in self.finite]
        if not self.finite or (blank and blank == regions):
            raise CannotCheck(f"{self.names[0]} gives only NaN or empty tensors to compare; give real --input-data")
        if blank:
            outcome.notes.append(f"{len(blank)} regions, such as {blank[0]!r}, were NaN or empty in both models.")
        if self.reference.single:
            outcome.notes.append("onnxruntime cannot run this model in fp64, so an fp32 copy was checked.")
        outcome.notes = list(dict.fromkeys(outcome.notes))
        return outcome


def _describe(found: Gap, tolerance: float) -> str:
    if not np.isfinite(found.absolute):
        return "differs in shape, in whole numbers or in where it is NaN"
    return f"differs by {found.absolute:.2e}, which is {found.relative:.2e} of its range (tolerance {tolerance:g})"
