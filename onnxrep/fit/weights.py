"""The weights that a fit may change."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from onnxrep.errors import Refusal
from onnxrep.ops.linear import Linear


class Weights(NamedTuple):
    kernel: np.ndarray  # [outputs, inputs / groups, *taps]
    bias: np.ndarray

    def scaled(self, scale: np.ndarray, shift: np.ndarray) -> Weights:
        kernel = self.kernel * scale.reshape(-1, *[1] * (self.kernel.ndim - 1))
        return Weights(kernel.astype(np.float32), (self.bias * scale + shift).astype(np.float32))


def free_weights(layer: Linear) -> Weights | None:
    """None unless the layer is plain, and has room for a bias for each output."""
    if layer.is_plain and (layer.bias or layer.node.op != "MatMul"):
        with suppress(Refusal):
            shift, rows, _ = np.atleast_1d(layer.shift()), layer.shape[0], layer.axes  # the window may refuse too
            if shift.size == shift.shape[-1] and shift.size in (1, rows):
                return Weights(layer.kernel().astype(np.float32), np.resize(shift, rows).astype(np.float32))
    return None
