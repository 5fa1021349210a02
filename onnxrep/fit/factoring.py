"""Lowering the rank of convolutions: the directions of each kernel that the outputs depend on least.

Errors are weighed by the moments of a layer's inputs and of its gradients, which are the Kronecker factors of the
Hessian. A kernel only gets a low rank here, after which `reduce-rank` splits it exactly.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxrep.algebra import Axis, CostModel
from onnxrep.algebra.cost import Cost, Part
from onnxrep.algebra.low_rank import factor_windows, refolded, unfolded
from onnxrep.errors import OnnxrepError
from onnxrep.fit.drift import Arrays
from onnxrep.fit.network import Network, Variant
from onnxrep.fit.patches import Moments, patches, telling_places
from onnxrep.fit.search import Candidate, rungs, vector_multiple
from onnxrep.fit.weights import Weights
from onnxrep.graph.cost import cost_of
from onnxrep.heads.find import find_head
from onnxrep.heads.head import Level
from onnxrep.ops.linear import Linear
from onnxrep.targets.estimate import running_cost

WIDEST = 2048  # of an unfolded kernel
LEAST_SAVING = 0.002  # of the model's time, by one layer
MOST_STEPS = 12  # for one layer
INPUT_RIDGE, GRADIENT_RIDGE = 0.02, 0.3  # few images show few classes, so the gradients are trusted less


class Rank(NamedTuple):
    layer: str
    rank: int


class Factoring:
    """Call `measure` for each feed, then `weigh` for each of some others, and then `candidates`."""

    def __init__(self, network: Network, costs: CostModel, seed: int) -> None:
        self._network, self._rng, whole = network, np.random.default_rng(seed), running_cost(network.model.graph)
        self.savings = {  # for each rank, from the highest down, as a share of the model's time
            name: found
            for name, least in _least_ranks(network).items()
            if whole and (found := _savings(network.layers[name], least, costs, costs.whole_price(whole)))
        }
        self._inputs, self._slopes = defaultdict[str, Moments](Moments), defaultdict[str, Moments](Moments)
        self._bases: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._errors: dict[str, list[np.ndarray]] = {name: [] for name in self.savings}

    def measure(self, values: Arrays, gradients: Arrays) -> None:
        for name in (name for name in self.savings if name in gradients):
            layer, gradient = self._network.layers[name], gradients[name]
            energies = np.square(gradient).sum(1)
            chosen, chances = telling_places(energies.ravel(), self._rng)
            places, (down, across) = np.unravel_index(chosen, energies.shape), layer.axes
            column = across._replace(kernel=1, before=across.before - across.span // 2)
            self._inputs[name].add(patches((down, column), values[layer.source.name], places)[None])
            # A place in the middle tensor is read by the outputs on both sides of it.
            row = patches((Axis(None), Axis(None, across.kernel, before=across.kernel // 2)), gradient, places)
            row = row.reshape(-1, across.kernel, len(chosen))[:, ::-1].reshape(row.shape)
            self._slopes[name].add((row / np.sqrt(chances, dtype=np.float32))[None])

    def _basis(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Its directions, the most needed first; and the rows that tell how much of each a kernel has."""
        if name not in self._bases:
            left, right = _root(self._slopes.pop(name), GRADIENT_RIDGE), _root(self._inputs.pop(name), INPUT_RIDGE)
            whitened = left.T @ unfolded(self._network.free[name].kernel) @ right
            axes = np.linalg.svd(whitened.astype(np.float32), full_matrices=False)[0]
            self._bases[name] = np.linalg.solve(left.T, axes).astype(np.float32), (left @ axes).T.astype(np.float32)
        return self._bases[name]

    def weigh(self, values: Arrays, gradients: Arrays) -> None:
        """What the loss of its last directions would do to the ends, to first order.

        Errors in neighbouring places add up, which singular values do not show: ranking by those lost twice as much.
        """
        for name in (name for name in (*self._inputs, *self._bases) if name in gradients):
            layer, kernel, gradient = self._network.layers[name], self._network.free[name].kernel, gradients[name]
            places = np.unravel_index(np.arange(gradient[:, 0].size), gradient[:, 0].shape)
            columns = patches(layer.axes, values[layer.source.name], places)
            slopes = (gradient.swapaxes(0, 1).reshape(len(kernel), -1) @ columns.T).reshape(kernel.shape)
            directions, amounts = self._basis(name)
            moved = np.einsum("or,ro->r", directions, amounts @ unfolded(kernel) @ unfolded(slopes).T)
            self._errors[name].append(np.square(moved[::-1].cumsum(dtype=float)[::-1]))

    def candidates(self) -> Iterator[Candidate]:
        for name, savings in self.savings.items():
            if self._errors[name]:
                errors = np.mean(self._errors[name], 0)
                yield from rungs(
                    Candidate(f"{name} at rank {rank}", saving, errors[rank], Rank(name, rank))
                    for rank, saving in savings.items()
                )

    def variant(self, taken: Iterable[Rank], start: Variant) -> Variant:
        ranks, weights = dict(sorted(taken, key=lambda each: -each.rank)), dict(start.weights)
        for name, rank in ranks.items():
            (kernel, bias), (directions, amounts) = self._network.weights(start, name), self._basis(name)
            kept = directions[:, :rank] @ (amounts[:rank] @ unfolded(kernel))
            weights[name] = Weights(refolded(kept, kernel.shape[3], kernel.shape[2]), bias)
        return replace(start, weights=weights, ranks=ranks)


def _least_ranks(network: Network) -> dict[str, int]:
    """Samples show only the common classes, so a rank that tells those apart looks free, and loses the others.

    So last layers stay whole, and those that lead to a detector's scores keep a direction for each class.
    """
    inner = network.stretch([layer.source.name for layer in network.layers.values()])
    least = {step.name: 1 for step in inner if step.weights}
    with suppress(OnnxrepError):
        if head := find_head(network.model, may_run=False).head:
            scores = [_holding(network, level, head.class_fields.start) for level in head.levels]
            least |= {step.name: head.classes for step in network.stretch(scores) if step.name in least}
    return least


def _holding(network: Network, level: Level, field: int) -> str:
    """The one of a level's outputs in which a field lies."""
    widths = [((network.tensors[name].shape or ())[1] or 0) // level.per_cell for name in level.outputs]
    return level.outputs[np.searchsorted(np.cumsum(widths), field, "right")]


def _savings(layer: Linear, least: int, costs: CostModel, whole: float) -> dict[int, float]:
    if layer.is_dense or not layer.is_basic or (old := cost_of(layer.node)) is None:
        return {}
    outputs, inputs, height, width = layer.shape
    if max(outputs * width, inputs * height) > WIDEST:
        return {}
    places = (layer.output.size or 0) // outputs
    between = places * factor_windows(layer.axes)[1][1].stride
    before, savings = costs.whole_price(old + Cost(weights=outputs * inputs * height * width)), {}
    for rank in range(multiple := vector_multiple(costs), min(outputs * width, inputs * height), multiple):
        down = Part(between * rank * inputs * height, inputs, rank, taps=height)
        across = Part(places * outputs * rank * width, rank, outputs, taps=width)
        new = Cost.layer(down, old.traffic) + Cost.layer(across, 2 * between * rank)
        saving = (before - costs.whole_price(new + Cost(weights=rank * (inputs * height + outputs * width)))) / whole
        if saving >= LEAST_SAVING and rank >= least:
            savings[rank] = saving
    return dict(list(savings.items())[:: -max(-(-len(savings) // MOST_STEPS), 1)])


def _root(moments: Moments, ridge: float) -> np.ndarray:
    """The Cholesky factor of the second moments."""
    (mean,), (covariance,) = moments.result()
    second = covariance + np.outer(mean, mean)
    energy = np.diag(second)
    return np.linalg.cholesky(second + np.diag(ridge * (energy + energy.mean()) / 2 + 1e-4 * energy + 1e-30))
