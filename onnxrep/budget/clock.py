"""A model's time on the target, beside the original's: measured if its runtime is here, and else from its prices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import process_time

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.fit.samples import batch_size
from onnxrep.graph import Model, Snapshot, load, snapshot
from onnxrep.runtime.engines import ENGINES
from onnxrep.runtime.timing import time_interleaved
from onnxrep.targets.estimate import running_cost
from onnxrep.targets.target import Target

SECONDS_EACH, FEWEST_RUNS, MOST_RUNS = 0.3, 9, 200


class Clock:
    """`milliseconds` are the original's, and None where the prices give only ratios."""

    def __init__(self, target: Target, original: Model, sample: np.ndarray, deployed: Snapshot | None = None) -> None:
        self._target, self.start = target, ENGINES.get(target.backend_name)
        self.milliseconds: float | None
        if self.start:
            self._original = self._call(deployed or snapshot(original), sample)
            self.milliseconds = time_interleaved([self._original], FEWEST_RUNS, clock=process_time)[0].median_ms
            self.source = f"measured in {target.backend_name} on one thread of this machine"
        else:
            self._price = self._priced(original, sample)
            speed = target.costs.macs_per_nanosecond
            self.milliseconds = self._price / speed / 1e6 if speed else None
            self.source = (
                f"estimated for {target.name} in INT8" if speed else f"by the prices of {target.name}, not timed"
            )

    def speed_up(self, model: Model, sample: np.ndarray, deployed: Snapshot | None = None) -> float:
        if not self.start:
            return self._price / self._priced(model, sample)
        runs = int(np.clip(1000 * SECONDS_EACH / max(self.milliseconds or 0, 1e-3), FEWEST_RUNS, MOST_RUNS))
        calls = [self._original, self._call(deployed or snapshot(model), sample)]
        return time_interleaved(calls, runs, warmup=2, clock=process_time)[1].speed_up  # other programs do not count

    def _call(self, state: Snapshot, sample: np.ndarray) -> Callable[[], object]:
        assert self.start
        image = load(state).graph.inputs[0]
        return partial(self.start(state, 1), {image.name: np.stack([sample] * batch_size(image))})

    def _priced(self, model: Model, sample: np.ndarray) -> float:
        cost = running_cost(at_size_of(model, sample).graph)
        if cost is None or not (price := self._target.costs.whole_price(cost)):
            raise OnnxrepError(
                f"the model's time on {self._target.name} cannot be estimated, as a size or an operator's arithmetic "
                "is unknown; --cut-head or --outputs may leave that part out"
            )
        return price


def at_size_of(model: Model, sample: np.ndarray) -> Model:
    """A copy, with no dynamic size."""
    return load(snapshot(model), {"": (batch_size(model.graph.inputs[0]), *sample.shape)})
