"""What a fit runs on: the user's samples, in batches, or made-up inputs where there are none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import islice

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Tensor
from onnxrep.progress import track
from onnxrep.runtime.feeds import Feed, Inputs
from onnxrep.runtime.runner import Runner

CACHE_BYTES = 384 << 20  # for each of the samples, their variations, the original's tensors and the fit's
FEWEST_SAMPLES, MOST_HELD_OUT = 4, 1000
_GRAINS = (2, 4, 8, 16, 32)  # sides of the blocks of equal values


def batch_size(tensor: Tensor) -> int:
    return (tensor.shape or (1,))[0] or 1


class Samples:
    """Some of the user's samples. If they are `reread`, those read first stay in memory."""

    def __init__(self, source: Sequence[np.ndarray], chosen: Sequence[int], reread: bool = True) -> None:
        self._source, self._chosen, self._reread = source, chosen, reread
        self._cache: dict[int, np.ndarray] = {}

    @staticmethod
    def spread(source: Sequence[np.ndarray], most: int, tensor: Tensor) -> Samples:
        """Evenly spaced, for one pass: at most so many, unless one batch of the tensor takes more."""
        count = min(len(source), max(most, batch_size(tensor)))
        return Samples(source, [index * len(source) // count for index in range(count)], reread=False)

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> np.ndarray:
        sample = self._cache[index] if index in self._cache else self._source[self._chosen[index]]
        if self._reread and len(self._cache) * sample.nbytes < CACHE_BYTES:
            self._cache[index] = sample
        return sample

    def batches(self, tensor: Tensor) -> int:
        return -(-len(self) // batch_size(tensor))

    def feeds(self, tensor: Tensor, most: int | None = None) -> Iterator[dict[str, np.ndarray]]:
        """In batches of the input's own size. The last is filled up from the start."""
        size = batch_size(tensor)
        for start in islice(range(0, len(self), size), most):
            yield {tensor.name: np.stack([self[(start + i) % len(self)] for i in range(size)])}


def split(source: Sequence[np.ndarray], seed: int = 0) -> tuple[Samples, Samples]:
    """Samples to fit, and others to hold out. All are read now, so that a bad file does not end a long fit."""
    size = max(source[0].size, 1)
    order = np.random.default_rng(seed).permutation(len(source))[: max(2000, 500_000_000 // size)]
    # A sample's copy would be no test of the fit.
    distinct = list({blake2b(source[i].tobytes()).digest(): i for i in track(order, "Reading the samples")}.values())
    if len(distinct) < FEWEST_SAMPLES:
        raise OnnxrepError(
            f"--relu --calibrate needs at least {FEWEST_SAMPLES} different samples, and a few hundred to fit well; "
            f"there are {len(distinct)}"
        )
    held = min(max(len(distinct) // 5, 2), MOST_HELD_OUT, max(64, 40_000_000 // size))
    return Samples(source, distinct[held:]), Samples(source, distinct[:held])


def made_up_feeds(original: Runner, inputs: Inputs) -> Iterator[Feed]:
    """The check's input and, unless the user gave it, coarser noise too: a network averages fine noise away."""
    feed = inputs.accepted_by(original, "the source")
    yield feed
    rng = np.random.default_rng(0)
    for grain in _GRAINS if inputs.data is None else ():
        yield {name: _coarse(value, grain, rng) for name, value in feed.items()}


def _coarse(values: np.ndarray, grain: int, rng: np.random.Generator) -> np.ndarray:
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f" or not values.ndim:
        return values
    shuffled = rng.permutation(values.ravel()).reshape(values.shape)
    return shuffled[np.ix_(*(np.arange(size) // (grain if size >= 2 * grain else 1) for size in values.shape))]
