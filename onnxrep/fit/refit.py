"""Refitting the layers after a change, in order, by regularized least squares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from math import prod

import numpy as np

from onnxrep.algebra.low_rank import Factors, unfolded
from onnxrep.fit.network import Network, Step, Variant
from onnxrep.fit.patches import patches, places_of, some_places
from onnxrep.fit.samples import Samples
from onnxrep.fit.stream import Cursor
from onnxrep.fit.weights import Weights
from onnxrep.progress import track

FEWEST_ROWS, ROWS_PER_UNKNOWN, FEWEST_FEEDS = 8192, 24, 64
WIDEST = 5000  # unknowns for each output; the normal equations of a wider layer would take gigabytes
ROWS_AT_ONCE = 1024
RIDGES = (150.0, 30.0, 5.0, 1.0, 0.2, 0.04, 0.008, 1e-3, 1e-4)  # of each input's energy
# Regression shrinks what it cannot predict, and the next activation turns that into a bias. So half is put back.
RESTORED_POWER, MOST_SHRINKAGE = 0.5, 1.5


def refit(network: Network, change: Variant, samples: Samples, description: str, seed: int = 0) -> Variant:
    """Each layer that lost rank, or that a swapped tensor reaches directly, learns to give the original's output again.

    Later layers stay: refitted too, they double the time and do no better on other images.
    """
    weights = dict(change.weights)
    student = replace(change, weights=weights)
    taught, learnt = Cursor(network, samples), Cursor(network, samples)
    moved, rng = set(change.swapped), np.random.default_rng(seed)
    for step in track(network.steps, description):
        if step.name in change.ranks:
            rows = _rows(step, taught, learnt, student, rng)
            weights[step.name] = _at_rank(weights[step.name], change.ranks[step.name], rows)
        elif any(tensor.name in moved for tensor in step.inputs):
            if not step.layer or not step.weights:
                moved.update(tensor.name for tensor in step.node.outputs)
            elif is_refitted(step):
                rows = _rows(step, taught, learnt, student, rng)
                weights[step.name] = least_squares(network.weights(student, step.name), step.layer.groups, rows)
    return student


def _at_rank(prior: Weights, rank: int, chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Weights:
    """The first factor stays, and the second is fitted to what that gives."""
    factors = Factors.of(prior.kernel, rank)
    down = unfolded(factors.down).astype(np.float32)
    between = (((down @ x.T.reshape(down.shape[1], -1)).reshape(-1, len(x)).T, y) for x, y in chunks)
    across, bias = least_squares(Weights(factors.across.astype(np.float32), prior.bias), 1, between)
    return Weights(factors._replace(across=across).product.astype(np.float32), bias)


def is_refitted(step: Step) -> bool:
    return step.weights is not None and step.weights.kernel[0].size <= WIDEST


def _rows(
    step: Step, taught: Cursor, learnt: Cursor, student: Variant, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Patches of the layer's input and the outputs that it should give there, from a few feeds at a time."""
    layer = step.layer
    assert layer is not None
    rank = student.ranks.get(step.name)
    rows = max(FEWEST_ROWS, ROWS_PER_UNKNOWN * (rank * layer.shape[3] if rank else prod(layer.shape[1:])))
    places = (step.node.output.size or 0) // layer.shape[0]
    feeds = min(max(-(-4 * rows // places), FEWEST_FEEDS), taught.count)
    each = min(-(-rows // feeds), places)
    goal, shortcut = _residual_sum(taught.network, step)
    pairs = zip(
        taught.read(Variant(), step, [goal], feeds), learnt.read(student, step, [layer.source.name, *shortcut], feeds)
    )

    def sample(wanted: Mapping[str, np.ndarray], given: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        source = given[layer.source.name]
        chosen = some_places(places_of(layer, source), each, rng)
        target, *others = (
            np.atleast_2d(np.moveaxis(values, layer.channel_axis, -1))[chosen]
            for values in (wanted[goal], *(given[name] for name in shortcut))
        )
        columns = patches(layer.axes, source, chosen)
        if step.name in student.unread:
            columns = columns.reshape(layer.shape[1], -1).copy()
            columns[student.unread[step.name]] = 0
        return columns.reshape(-1, len(target)).T, target - sum(others)

    while chunk := [sample(*pair) for pair in islice(pairs, max(ROWS_AT_ONCE // each, 1))]:
        inputs, targets = (np.concatenate(part, dtype=np.float32) for part in zip(*chunk))
        yield inputs, targets


def _residual_sum(network: Network, step: Step) -> tuple[str, list[str]]:
    """A layer that is added to a shortcut aims at the sum, and so makes up for the shortcut's error too."""
    total = network.sole_reader(step.name)
    if total and total.node.op == "Add" and not total.layer:
        (other,) = (tensor for tensor in total.inputs if tensor is not step.node.output)
        if other.producer and other.producer.rank < step.node.rank and other.shape == step.node.output.shape:
            return total.name, [other.name]
    return step.name, []


def least_squares(prior: Weights, groups: int, chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Weights:
    """Ridge regression toward the prior, from chunks of input rows and their targets, with some spread restored."""
    kernel = prior.kernel.reshape(groups, len(prior.bias) // groups, -1).transpose(0, 2, 1)
    _, width, outputs = kernel.shape
    # For each half of the rows.
    grams, products = np.zeros((2, groups, width + 1, width + 1)), np.zeros((2, groups, width + 1, outputs))
    centre, moments = None, np.zeros((2, groups, 1, outputs))
    for inputs, targets in chunks:
        x, y = (values.reshape(len(values), groups, -1).transpose(1, 0, 2) for values in (inputs, targets))
        centre = x.mean(1, keepdims=True) if centre is None else centre  # keeps float32 sums accurate
        design = np.ones((groups, x.shape[1], width + 1), np.float32)
        np.subtract(x, centre, out=design[..., :-1])
        moments += y.sum(1, float, keepdims=True), np.square(y, dtype=float).sum(1, keepdims=True)
        missing = y - x @ kernel - prior.bias.reshape(groups, 1, -1)
        for gram, product, rows, wanted in zip(grams, products, *(np.array_split(a, 2, 1) for a in (design, missing))):
            gram += rows.transpose(0, 2, 1) @ rows
            product += rows.transpose(0, 2, 1) @ wanted
    if centre is None or not (np.isfinite(grams).all() and np.isfinite(products).all()):
        return prior
    gram, count = grams.sum(0), grams[:, 0, -1, -1].sum()
    change = _solved(gram, products.sum(0), _best_ridge(grams, products)) if count > 1 else 0 * products[0]
    fitted, mean = kernel + change[:, :-1], gram[:, -1:, :-1] / count
    level = prior.bias.reshape(groups, 1, -1) + centre @ kernel + change[:, -1:] + mean @ fitted
    variance = (fitted * (gram[:, :-1, :-1] @ fitted)).sum(1, keepdims=True) / count - (mean @ fitted) ** 2
    shrinkage = (moments[1] / count - (moments[0] / count) ** 2) / np.maximum(variance, 1e-30)
    fitted *= shrinkage.clip(1, MOST_SHRINKAGE**2) ** (RESTORED_POWER / 2)
    return Weights(
        fitted.transpose(0, 2, 1).reshape(prior.kernel.shape).astype(np.float32),
        (level - (centre + mean) @ fitted).ravel().astype(np.float32),
    )


def _best_ridge(grams: np.ndarray, products: np.ndarray) -> float:
    """The one with which the first half of the rows best predicts the second. Few rows would choose by chance."""
    scarcity = (grams.shape[2] - 1) / grams[:, 0, -1, -1].sum()
    least, best = np.inf, RIDGES[0]
    for ridge in (each for each in RIDGES if each >= scarcity**2):
        change = _solved(grams[0], products[0], ridge)
        if not (error := (change * (grams[1] @ change - 2 * products[1])).sum()) < least:
            break
        least, best = error, ridge
    return best


def _solved(gram: np.ndarray, product: np.ndarray, ridge: float) -> np.ndarray:
    """The ridge follows each input's own energy, with a floor for inputs that were silent in these samples."""
    diagonal, damped = np.arange(gram.shape[1] - 1), gram.copy()
    energy = gram[:, diagonal, diagonal]
    damped[:, diagonal, diagonal] += ridge * (energy + 0.1 * energy.mean()) + 1e-12
    return np.linalg.solve(damped, product)
