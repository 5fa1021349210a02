"""The check: both models run on the same inputs, and their outputs and rewritten regions are compared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxrep.check.compare import Gap, gap
from onnxrep.check.feeds import Feed, Inputs, minds_the_sign
from onnxrep.check.runner import Runner, computed
from onnxrep.check.watch import Watch
from onnxrep.errors import CannotCheck
from onnxrep.graph import Snapshot
from onnxrep.report import Check, Difference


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
    needs_negatives = minds_the_sign(source) or minds_the_sign(result)
    for feeds in inputs.rounds(comparison.reference.inputs):
        if accepted := comparison.first_accepted(feeds):
            comparison.outcome.input_shapes.append({name: list(np.shape(v)) for name, v in accepted[0].items()})
            comparison.run(*accepted)
            if needs_negatives and comparison.outcome.passed and (signed := inputs.signed(accepted[0])):
                comparison.run_if_defined(signed)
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

    def run_if_defined(self, feed: Feed) -> None:
        """Compare on an input that may lie outside the source's domain, as a negative one does for a logarithm."""
        try:
            expected = self.reference(feed)
        except CannotCheck:
            return
        if all(np.isfinite(v).all() for v in expected.values() if isinstance(v, np.ndarray) and v.dtype.kind == "f"):
            self.run(feed, expected)

    def run(self, feed: Feed, expected: Mapping[str, Any]) -> None:
        outcome, single = self.outcome, self.reference.single
        try:
            self.candidate = self.candidate or Runner(self.result, self.probes, single=single, once=True)
            feed = {mine.name: feed[theirs.name] for mine, theirs in self._input_pairs(self.candidate)}
            gaps = self._gaps(expected, self.candidate(feed))
            fed, wrong_choices = {name: expected[name] for name in self.choices}, {}
            if fed and self._exceeds(gaps):
                gaps = self._gaps(expected, Runner(self.result, self.probes, fed, single, once=True)(feed | fed))
                wrong_choices = self._wrong_choices(expected, feed)
                if not wrong_choices:
                    outcome.notes.append("Choices that rounding or chance can flip, such as TopK's, were held equal.")
            if self._exceeds(gaps):
                gaps |= self._gaps_of_each_region(expected, feed, gaps)
            gaps |= wrong_choices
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

    def _exceeds(self, gaps: Mapping[str, Gap]) -> bool:
        return any(found.relative > self.outcome.tolerance for found in gaps.values())

    def _wrong_choices(self, expected: Mapping[str, Any], feed: Feed) -> dict[str, Gap]:
        """Rounding excuses a choice only if the result makes the source's own, given the source's values."""
        made = [name for name in self.choices if name not in self.watch.draws]
        grounds = {b: expected[a] for b, a in self.pairs.items() if b in self.watch.grounds and b not in feed}
        fed = {name: value for name, value in grounds.items() if isinstance(value, np.ndarray)}
        fed |= {name: expected[name] for name in self.choices}
        actual = Runner(self.result, list(map(computed, made)), fed, self.reference.single, once=True)(feed | fed)
        gaps = {name: gap(expected[name], actual[computed(name)]) for name in made}
        return {name: found for name, found in gaps.items() if found.relative > self.outcome.tolerance}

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
