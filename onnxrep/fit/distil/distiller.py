"""Training a swapped network end to end, in torch, to give the original's outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from time import monotonic

import numpy as np
import torch
from torch import Tensor

from onnxrep.errors import OnnxrepError, Refusal, first_line
from onnxrep.fit.augment import Varied
from onnxrep.fit.distil.interpreter import Interpreter, Parameters, as_tensor
from onnxrep.fit.distil.objective import objective
from onnxrep.fit.distil.whitened import WhitenedLayer
from onnxrep.fit.drift import drift
from onnxrep.fit.network import Network, Variant
from onnxrep.fit.samples import Samples
from onnxrep.heads.find import find_head
from onnxrep.progress import track

BATCH_VALUES, SMALLEST_BATCH, LARGEST_BATCH = 1_500_000, 2, 64
OBSERVED_BATCHES = 8
SCENE_SHARE = 0.4
RATE_PER_DRIFT, HIGHEST_RATE, WARM_UP_STEPS = 0.06, 0.02, 10
TRIAL_STEPS, TRIAL_BATCHES, TOLERATED_RISE, SLOWER = 20, 4, 1.1, 3
FAITHFUL = 0.01  # the drift between torch and onnxruntime on the original, which in fp16 is not small
ROUNDING_SHARE = 0.25  # of the drift, that bfloat16 may cause
TICKS = 200  # of the progress bar


class Distiller:
    """Raises Refusal unless torch computes from the original what onnxruntime does."""

    def __init__(self, network: Network, samples: Samples) -> None:
        if not network.free:
            raise Refusal("the model has no weights that distillation could train")
        self.network, self._run = network, Interpreter(network)
        self._teacher = network.runner(Variant(), network.ends)
        self._batches = self._endless(samples)
        self._head = None
        with suppress(OnnxrepError):
            self._head = find_head(network.model).head
        self._rate_per_drift, self._trial = RATE_PER_DRIFT, [*islice(self._batches, TRIAL_BATCHES)]
        batch, expected = self._trial[0]
        self._variances = {name: float(values.var()) or 1.0 for name, values in expected.items()}
        if not self._own_drift(batch, expected, halved=False) <= FAITHFUL:
            raise Refusal("distillation's own run of the model differs from onnxruntime's")
        # Emulated bfloat16 is slower than float32.
        is_native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
        self._rounding = self._own_drift(batch, expected, halved=True) if is_native else np.inf

    def __call__(self, start: Variant, start_drift: float, seconds: float) -> Variant:
        deadline, halved = monotonic() + seconds, bool(self._rounding < ROUNDING_SHARE * start_drift)
        layers = self._whitened(start, torch.bfloat16 if halved else torch.float32)
        rate = min(self._rate_per_drift * start_drift, HIGHEST_RATE)

        def loss_on(batch: Tensor, expected: dict[str, Tensor]) -> Tensor:
            with torch.autocast("cpu", torch.bfloat16, halved):
                actual = self._run(batch, _parameters(layers), start.swapped)
            return objective(actual, expected, self._variances, self._head)

        @torch.no_grad()
        def trial_loss() -> float:
            return sum(float(loss_on(*each)) for each in self._trial)

        first, steps = trial_loss(), 0
        for left in _countdown(deadline, f"Distilling {len(start.swapped)} Relus"):
            steps += 1
            loss = loss_on(*next(self._batches))
            if loss.requires_grad and loss.isfinite():
                loss.backward()
                for layer in layers.values():
                    layer.step(rate * left * min(steps / WARM_UP_STEPS, 1))
            # The rate that a network bears differs tenfold between models, so the first steps are a trial.
            if self._trial and steps == TRIAL_STEPS:
                if trial_loss() <= TOLERATED_RISE * first:
                    self._trial = []
                else:
                    rate, self._rate_per_drift, steps = rate / SLOWER, self._rate_per_drift / SLOWER, 0
                    for name, layer in layers.items():
                        layer.restart(self.network.weights(start, name))
        return Variant(start.swapped, {name: layer.weights for name, layer in layers.items()})

    def _endless(self, samples: Samples) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Batches of varied samples, with the original's outputs."""
        network = self.network
        size = min(max(BATCH_VALUES // samples[0].size, SMALLEST_BATCH), LARGEST_BATCH)
        varied = iter(Varied(samples, network.channel_axis, SCENE_SHARE))
        while True:
            feeds = [np.stack([*islice(varied, network.batch)]) for _ in range(0, size, network.batch)]
            outputs = [self._teacher({network.input.name: feed}) for feed in feeds]
            expected = {name: np.concatenate([np.atleast_1d(each[name]) for each in outputs]) for name in network.ends}
            yield as_tensor(np.concatenate(feeds)), {name: as_tensor(values) for name, values in expected.items()}

    def _own_drift(self, batch: Tensor, expected: dict[str, Tensor], halved: bool) -> float:
        free, ends = self.network.free, self.network.ends
        parameters = {name: (as_tensor(kernel), as_tensor(bias)) for name, (kernel, bias) in free.items()}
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
        layers = {name: WhitenedLayer(network.layers[name], network.weights(start, name)) for name in network.free}
        for _ in range(OBSERVED_BATCHES):
            values = self._run(next(self._batches)[0], _parameters(layers), start.swapped)
            for name, each in layers.items():
                each.observe(values[each.layer.source.name].nan_to_num(0, 0, 0), values[name].nan_to_num(0, 0, 0), rng)
        for each in layers.values():
            each.whiten(dtype)
        return layers


def _parameters(layers: Mapping[str, WhitenedLayer]) -> Parameters:
    return {name: (layer.kernel, layer.bias) for name, layer in layers.items()}


def _countdown(deadline: float, description: str) -> Iterator[float]:
    """The share of the time that is left, until none is."""
    seconds = max(deadline - monotonic(), 1e-9)
    for tick in track(range(TICKS - 1, -1, -1), description):
        while (left := (deadline - monotonic()) / seconds) > tick / TICKS:
            yield left
