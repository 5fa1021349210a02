"""Which errors at a network's ends change its answers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.fit.agreement import is_classifier
from onnxrep.fit.drift import Arrays
from onnxrep.fit.network import Network
from onnxrep.heads import Head
from onnxrep.heads.find import find_head
from onnxrep.heads.geometry import sigmoid

BACKGROUND = 0.02  # the weight of an empty cell, beside 1 for a sure object
SATURATED = 0.1  # the weight of a logit far out on its sigmoid, beside 1 for one at the middle
TEMPERATURE, EVEN_SHARE = 2.0, 0.1  # of a classifier's weights


class Emphasis:
    """Weights for the square errors of one batch. Their sum is about the square of the drift, where it counts."""

    def __init__(self, variances: Mapping[str, float], head: Head | None = None, ranks_classes: bool = False) -> None:
        self._variances, self._head, self._ranks_classes = variances, head, ranks_classes

    @staticmethod
    def of(network: Network, expected: Iterable[Arrays], by_drift: bool) -> Emphasis:
        """From some of the original's results. `by_drift` weighs all of a classifier's logits alike."""
        some, head = list(expected), None
        variances = {name: float(np.var([each[name] for each in some], dtype=float)) or 1.0 for name in network.ends}
        with suppress(OnnxrepError):
            head = find_head(network.model).head
        is_seen = head is not None and set(head.outputs) <= set(network.ends)
        return Emphasis(variances, head if is_seen else None, not by_drift and is_classifier(network.model))

    def __call__(self, expected: Arrays, *others: Arrays) -> dict[str, np.ndarray]:
        """A place counts if any of the networks sees something in it."""
        results = [
            {name: np.asarray(each[name], np.float32) for name in self._variances} for each in (expected, *others)
        ]
        weights = dict(self._in_head(self._head, results)) if self._head else {}
        rest = [name for name in self._variances if name not in weights]
        for name in rest:
            values = [each[name] for each in results]
            even = np.full(values[0].shape, 1 / max(values[0].size, 1), np.float32)
            likely = np.mean([_chances(each) for each in values], 0) if self._ranks_classes else even
            weights[name] = (likely + EVEN_SHARE * (even - likely)) / self._variances[name]
        return {name: each / (len(rest) + bool(self._head)) for name, each in weights.items()}

    def error(self, pairs: Iterable[tuple[Arrays, Arrays]]) -> float:
        """Over pairs of the original's results and another's."""
        sums = [
            sum(np.sum(w * np.square(actual[name] - expected[name], dtype=float)) for name, w in weights.items())
            for expected, actual in pairs
            for weights in [self(expected, actual)]
        ]
        return float(np.sqrt(np.mean(sums)))

    def _in_head(self, head: Head, results: list[dict[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        levels = []
        for level in head.levels:
            maps = np.stack([np.concatenate([each[name] for name in level.outputs], 1) for each in results])
            chances = sigmoid(maps).reshape(*maps.shape[:2], len(level.anchors) or 1, -1, *maps.shape[3:])
            cells = chances[:, :, :, head.gate_fields].max((0, 3))[:, :, None] + BACKGROUND
            mean = chances.mean(0)
            slopes = 4 * mean * (1 - mean) + SATURATED
            slopes[:, :, ~head.bounded_fields] = 1
            levels.append((level, (slopes * cells).reshape(maps.shape[1:]), cells.sum() * head.field_count))
        total = sum(share for _, _, share in levels)
        for level, weights, _ in levels:
            scale = total * max(self._variances[name] for name in level.outputs)
            edges = np.cumsum([results[0][name].shape[1] for name in level.outputs[:-1]], dtype=int)
            yield from zip(level.outputs, np.split(weights / scale, edges, 1))


def _chances(logits: np.ndarray) -> np.ndarray:
    """They add up to 1 over the batch."""
    rows = logits.reshape(len(logits), -1)
    powers = np.exp((rows - rows.max(1, keepdims=True)) / TEMPERATURE)
    return (powers / powers.sum(1, keepdims=True) / len(rows)).reshape(logits.shape)
