"""Which errors at a network's ends change its answers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.fit.drift import Arrays
from onnxrep.graph import Model
from onnxrep.heads import Head
from onnxrep.heads.find import find_head
from onnxrep.heads.geometry import sigmoid

BACKGROUND = 0.02  # the weight of an empty cell, beside 1 for a sure object
SATURATED = 0.1  # the weight of a logit far out on its sigmoid, beside 1 for one at the middle
TEMPERATURE, EVEN_SHARE = 2.0, 0.1  # of a classifier's weights


class Emphasis:
    """Weights for the square errors of one batch. Their sum is about the square of the drift, where it counts."""

    def __init__(
        self,
        model: Model,
        ends: Sequence[str],
        some: Sequence[Arrays] = (),
        ranks: bool = False,
        in_head: bool = True,
        by_ap50: bool = False,
    ) -> None:
        """`some` of the original's results give the spread of each end; without them each batch gives its own.

        With `ranks`, the ends are a classifier's logits, of which the largest count most. With `in_head`, so do the
        cells in which a detector sees something. `by_ap50`, a box's bins together count as one score does, and so do
        the classes behind an objectness. With each of them counted so, a fit lost two to eight times as much.
        """
        self.ends, self._ranks_classes, self._head = list(ends), ranks, None
        self._by_ap50 = by_ap50
        self._variances = {name: _variance([each[name] for each in some]) for name in ends if some}
        with suppress(OnnxrepError):
            head = find_head(model, may_run=False).head if in_head else None
            self._head = head if head and not head.activated and set(head.outputs) <= set(ends) else None

    def __call__(self, expected: Arrays, *others: Arrays) -> dict[str, np.ndarray]:
        """A place counts if any of the networks sees something in it."""
        names = [name for name in self.ends if name in expected]
        results = [{name: np.asarray(each[name], np.float32) for name in names} for each in (expected, *others)]
        variances = self._variances or {name: _variance(each) for name, each in results[0].items()}
        weights = dict(self._in_head(self._head, results, variances)) if self._head else {}
        rest = [name for name in names if name not in weights]
        for name in rest:
            values = [each[name] for each in results]
            even = np.full(values[0].shape, 1 / max(values[0].size, 1), np.float32)
            likely = np.mean([_chances(each) for each in values], 0) if self._ranks_classes else even
            weights[name] = (likely + EVEN_SHARE * (even - likely)) / variances[name]
        return {name: each / (len(rest) + bool(self._head)) for name, each in weights.items()}

    def error(self, pairs: Iterable[tuple[Arrays, Arrays]]) -> float:
        """Over pairs of the original's results and another's."""
        sums = [
            sum(np.sum(w * np.square(actual[name] - expected[name], dtype=float)) for name, w in weights.items())
            for expected, actual in pairs
            for weights in [self(expected, actual)]
        ]
        return float(np.sqrt(np.mean(sums)))

    def _in_head(
        self, head: Head, results: list[dict[str, np.ndarray]], variances: Mapping[str, float]
    ) -> Iterator[tuple[str, np.ndarray]]:
        levels = []
        for level in head.levels:
            planes = np.stack([level.planes([each[name] for name in level.outputs]) for each in results])
            chances = sigmoid(planes)
            cells = sigmoid(head.gates(planes)).max(0)[:, :, None] + BACKGROUND
            mean = chances.mean(0)
            slopes = 4 * mean * (1 - mean) + SATURATED
            slopes[:, :, ~head.bounded_fields] = 1
            if self._by_ap50 and not head.rules.centre:
                slopes[:, :, head.classes * head.classes_first :][:, :, : head.box_fields] /= head.box_fields
            if self._by_ap50 and head.rules.fifth == "objectness":
                slopes[:, :, head.class_fields] /= max(head.classes, 1)
            levels.append((level, slopes * cells, cells.sum() * head.field_count))
        total = sum(share for _, _, share in levels)
        for level, weights, _ in levels:
            scale = total * max(variances[name] for name in level.outputs)
            shapes = [results[0][name].shape for name in level.outputs]
            edges = np.cumsum([shape[1] // level.per_cell for shape in shapes[:-1]], dtype=int)
            yield from zip(level.outputs, map(np.reshape, np.split(weights / scale, edges, 2), shapes))


def _variance(values: Sequence[np.ndarray] | np.ndarray) -> float:
    """A single score has none, so its size stands in."""
    return (float(np.var(values, dtype=float)) or float(np.max(np.square(values))) if np.size(values) else 0) or 1.0


def _chances(logits: np.ndarray) -> np.ndarray:
    """They add up to 1 over the batch."""
    rows = logits.reshape(len(logits), -1)
    powers = np.exp((rows - rows.max(1, keepdims=True)) / TEMPERATURE)
    return (powers / powers.sum(1, keepdims=True) / len(rows)).reshape(logits.shape)
