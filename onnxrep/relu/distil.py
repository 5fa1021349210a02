"""Training a swapped network end to end, in torch, to give the original's outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from time import monotonic

import numpy as np
import torch
from torch import Tensor

from onnxrep.errors import OnnxrepError, Refusal, first_line
from onnxrep.heads.find import find_head
from onnxrep.progress import track
from onnxrep.relu.augment import varied
from onnxrep.relu.drift import drift
from onnxrep.relu.interpreter import Interpreter, as_tensor
from onnxrep.relu.network import Network, Variant
from onnxrep.relu.objective import objective
from onnxrep.relu.stream import Samples
from onnxrep.relu.whitened import WhitenedLayer

BATCH_VALUES, SMALLEST_BATCH, LARGEST_BATCH = 1_500_000, 2, 64
OBSERVED_BATCHES = 8
RATE_PER_DRIFT, HIGHEST_RATE, WARM_UP_STEPS = 0.06, 0.02, 20
FAITHFUL = 0.01  # the drift between torch and onnxruntime on the original, which in fp16 is not small
ROUNDING_SHARE = 0.25  # of the drift, that bfloat16 may cause
TICKS = 200  # of the progress bar


class Distiller:
    """Raises Refusal unless torch computes from the original what onnxruntime does."""

    def __init__(self, network: Network, samples: Samples) -> None:
        if not network.layers:
            raise Refusal("the model has no weights that distillation could train")
        self.network, self._run = network, Interpreter(network)
        self._teacher = network.runner(Variant(), network.ends)
        self._batches = self._endless(samples)
        self._head = None
        with suppress(OnnxrepError):
            self._head = find_head(network.model).head
        batch, expected = next(self._batches)
        self._variances = {name: float(values.var()) or 1.0 for name, values in expected.items()}
        if not self._own_drift(batch, expected, halved=False) <= FAITHFUL:
            raise Refusal("distillation's own run of the model differs from onnxruntime's")
        # Emulated bfloat16 is slower than float32.
        is_native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
        self._rounding = self._own_drift(batch, expected, halved=True) if is_native else np.inf

    def __call__(self, start: Variant, start_drift: float, seconds: float) -> Variant:
        deadline, halved = monotonic() + seconds, bool(self._rounding < ROUNDING_SHARE * start_drift)
        layers = self._whitened(start, torch.bfloat16 if halved else torch.float32)
        parameters = {name: (layer.kernel, layer.bias) for name, layer in layers.items()}
        rate = min(RATE_PER_DRIFT * start_drift, HIGHEST_RATE)
        for step, left in enumerate(_countdown(deadline, f"Distilling {len(start.swapped)} Relus"), 1):
            batch, expected = next(self._batches)
            with torch.autocast("cpu", torch.bfloat16, halved):
                actual = self._run(batch, parameters, start.swapped)
            loss = objective(actual, expected, self._variances, self._head)
            if loss.requires_grad and loss.isfinite():
                loss.backward()
                for layer in layers.values():
                    layer.step(rate * left * min(step / WARM_UP_STEPS, 1))
        return Variant(start.swapped, {name: layer.weights for name, layer in layers.items()})

    def _endless(self, samples: Samples) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Batches of varied samples, with the original's outputs."""
        network, rng = self.network, np.random.default_rng(0)
        size = min(max(BATCH_VALUES // samples[0].size, SMALLEST_BATCH), LARGEST_BATCH)
        order = (index for _ in count() for index in rng.permutation(len(samples)))
        while True:
            feeds = [
                np.stack([varied(samples, next(order), network.channel_axis, rng) for _ in range(network.batch)])
                for _ in range(-(-size // network.batch))
            ]
            outputs = [self._teacher({network.input.name: feed}) for feed in feeds]
            expected = {name: np.concatenate([np.atleast_1d(each[name]) for each in outputs]) for name in network.ends}
            yield as_tensor(np.concatenate(feeds)), {name: as_tensor(values) for name, values in expected.items()}

    def _own_drift(self, batch: Tensor, expected: dict[str, Tensor], halved: bool) -> float:
        layers, ends = self.network.layers, self.network.ends
        parameters = {
            name: (as_tensor(each.weights.kernel), as_tensor(each.weights.bias)) for name, each in layers.items()
        }
        try:
            with torch.autocast("cpu", torch.bfloat16, halved):
                actual = self._run(batch, parameters, ())
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            raise Refusal(f"distillation cannot run the model on a batch: {first_line(error)}") from None
        wanted, given = ({name: maps[name].float().numpy() for name in ends} for maps in (expected, actual))
        return drift([(wanted, given)], ends)

    @torch.no_grad()
    def _whitened(self, start: Variant, dtype: torch.dtype) -> dict[str, WhitenedLayer]:
        network, rng = self.network, np.random.default_rng(0)
        layers = {name: WhitenedLayer(layer, network.weights(start, name)) for name, layer in network.layers.items()}
        parameters = {name: (layer.kernel, layer.bias) for name, layer in layers.items()}
        for _ in range(OBSERVED_BATCHES):
            values = self._run(next(self._batches)[0], parameters, start.swapped)
            for name, each in layers.items():
                each.observe(values[each.layer.source.name].nan_to_num(0, 0, 0), values[name].nan_to_num(0, 0, 0), rng)
        for each in layers.values():
            each.whiten(dtype)
        return layers


def _countdown(deadline: float, description: str) -> Iterator[float]:
    """The share of the time that is left, until none is."""
    seconds = max(deadline - monotonic(), 1e-9)
    for tick in track(range(TICKS - 1, -1, -1), description):
        while (left := (deadline - monotonic()) / seconds) > tick / TICKS:
            yield left
