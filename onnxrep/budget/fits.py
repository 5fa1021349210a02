"""The candidates that change weights, each with its saving and its sensitivity, and their joint refit.

Two other kinds lose far more than a smaller input of the same speed: dropping residual blocks, and making a block
linear so that it merges. Distillation for the minutes that a CPU has changes little of what a fit loses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf

import numpy as np

from onnxrep.budget.clock import Clock
from onnxrep.budget.workshop import Made, Workshop
from onnxrep.fit.augment import Views
from onnxrep.fit.drift import Arrays, undecoded_tensors
from onnxrep.fit.emphasis import Emphasis
from onnxrep.fit.factoring import Factoring, Rank
from onnxrep.fit.network import Network, Variant
from onnxrep.fit.pruning import Pruning, Removal
from onnxrep.fit.relu.hinges import Hinge, best_hinges, sensitivities, swapped_and_refitted
from onnxrep.fit.relu.prices import saving
from onnxrep.fit.relu.profile import profiles
from onnxrep.fit.relu.slopes import Slopes, slopes_of
from onnxrep.fit.samples import Samples
from onnxrep.fit.search import Candidate
from onnxrep.fit.sensitivity import backpropagated
from onnxrep.heads import head_tensors
from onnxrep.ops.activation import activations_in
from onnxrep.passes import fold_constants, reduce_rank, remove_channels, swap_to_relu
from onnxrep.progress import track
from onnxrep.runtime.images import gives_vectors
from onnxrep.stages.selection import Selection

LEAST_GAIN = 1.1  # of swapping every activation. Below it, a fit cannot beat a smaller input.
FITTED_VIEWS, SURVEYED_FEEDS = 128, 24
MEASURED_ELEMENTS, FEWEST_MEASURED, MOST_MEASURED = 2e9, 96, 320  # of all tensors; and views


class Fits:
    """Of the model at one size. A candidate's saving is a share of that model's time."""

    def __init__(self, workshop: Workshop, made: Made) -> None:
        model, sides, costs = made.unfitted, made.subject.sides, workshop.target.costs
        self._workshop, self._sides = workshop, sides
        self._clock = Clock(workshop.target, made.outcome.model, made.sample, workshop.for_timing(sides))
        self.candidates: list[Candidate] = []
        self.notes: list[str] = []
        self._seed, select = workshop.options.seed or 0, Selection(workshop.options)
        found = [each for each in activations_in(model.graph) if not each.is_kept and select([swap_to_relu])]
        savings = {each.output.name: worth for each in found if (worth := saving(each, costs))}
        gain = 1.0
        if savings:
            gain = self.tried(Variant(frozenset(savings)))[1]
            if gain < LEAST_GAIN:
                self.notes.append(f"ReLU was not tried, as even all of them would run only {gain:.2f} times as fast.")
                savings = {}
        network = self._network = Network(model, made.sample.shape, undecoded_tensors(model), [fold_constants], savings)
        self._pruning, self._factoring = Pruning(network, costs, self._seed), Factoring(network, costs, self._seed)
        # A detector loses its rare classes with its channels, which few samples do not show.
        prunes = self._pruning.widths and select([remove_channels]) and not head_tensors(network.model)
        factors = self._factoring.savings and select([reduce_rank])
        kinds: list[Pruning | Factoring] = [self._pruning] * bool(prunes) + [self._factoring] * bool(factors)
        if not (kinds or network.activations):
            return
        fitted = Samples(workshop.frames.at(sides), workshop.split.fitted, cached=True)
        self._views = Views(fitted, network.channel_axis, self._seed).first(FITTED_VIEWS)
        some = list(map(network.runner(Variant(), network.ends), self._views.feeds(network.input, SURVEYED_FEEDS)))
        self._emphasis = Emphasis(network.model, network.ends, some, gives_vectors(model), by_ap50=True)
        with np.errstate(all="ignore"):
            if network.activations:
                self.candidates += self._relus({name: savings[name] for name in network.activations}, 1 - 1 / gain)
            if kinds:
                rest = 1 if costs.activations else 1 / max(gain, 1)  # of the time, which the prices know of
                self.candidates += (replace(each, saving=rest * each.saving) for each in self._thinnings(kinds, fitted))

    def tried(self, variant: Variant) -> tuple[Made, float]:
        """In floats, and how many times as fast it makes the result."""
        made, deployed = self._workshop.trial(self._sides, variant), self._workshop.for_timing(self._sides, variant)
        return made, self._clock.speed_up(made.outcome.model, made.sample, deployed)

    def _thinnings(self, kinds: Sequence[Pruning | Factoring], fitted: Samples) -> Iterator[Candidate]:
        """What to take from a layer is chosen on some images, and what that costs is seen on others."""
        network = self._network
        elements = sum(step.node.output.size or 0 for step in network.steps) / network.batch
        measured = int(np.clip(MEASURED_ELEMENTS / max(elements, 1), FEWEST_MEASURED, MOST_MEASURED))
        ranking = min(measured, len(fitted)) // 4

        def passes(samples: Samples, count: int, description: str) -> Iterator[tuple[Arrays, Arrays]]:
            views = Views(samples, network.channel_axis, self._seed).first(count).first(count)
            feeds = track(views.feeds(network.input), description)
            for values, gradients in backpropagated(network.model, self._emphasis, feeds, self._seed):
                yield values, {tensor.name: each for tensor, each in gradients if np.isfinite(each).all()}

        for found in passes(Samples(fitted, range(ranking, len(fitted))), measured, "Measuring the layers"):
            for kind in kinds:
                kind.measure(*found)
        for found in passes(fitted.first(ranking), max(ranking, SURVEYED_FEEDS), "Ranking the layers"):
            for kind in kinds:
                kind.weigh(*found)
        for kind in kinds:
            yield from kind.candidates()

    def _relus(self, savings: dict[str, float], whole: float) -> Iterator[Candidate]:
        network = self._network

        def slopes(turn: int, description: str) -> Iterator[Slopes]:
            feeds = track(self._views.feeds(network.input, SURVEYED_FEEDS), description)
            return slopes_of(network, feeds, self._emphasis, self._seed + turn)

        found = profiles(slopes(0, "Measuring the activations"), self._seed)
        hinges = best_hinges(network, found)
        errors = sensitivities(hinges, found, slopes(1, "Ranking the activations"))
        saved = {name: each * (network.tensors[name].size or 1) for name, each in savings.items()}
        for name in (name for name in saved if errors[name] < inf):
            yield Candidate(name, whole * saved[name] / sum(saved.values()), errors[name], hinges[name])

    def variant(self, taken: Sequence[Candidate]) -> Variant:
        hinges = {each.name: each.rewrite for each in taken if isinstance(each.rewrite, Hinge)}
        with np.errstate(all="ignore"):
            start = self._pruning.variant(each.rewrite for each in taken if isinstance(each.rewrite, Removal))
            start = self._factoring.variant((each.rewrite for each in taken if isinstance(each.rewrite, Rank)), start)
            if not (hinges or start.ranks):  # a refit of whole layers gains nothing more
                return start
            return swapped_and_refitted(self._network, hinges, self._views, self._seed, start)

    def in_words(self, taken: Sequence[Candidate]) -> str:
        relus = sum(isinstance(each.rewrite, Hinge) for each in taken)
        most = {each.rewrite.width: each.rewrite.channels for each in taken if isinstance(each.rewrite, Removal)}
        split = len({each.rewrite.layer for each in taken if isinstance(each.rewrite, Rank)})
        kinds = (
            (relus, f"ReLU for {relus} of {len(self._network.activations)} activations"),
            (most, f"{sum(most.values()):,} fewer channels in {_layers(len(most))}"),
            (split, f"a lower rank in {_layers(split)}"),
        )
        return " and ".join(words for count, words in kinds if count)


def _layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"
