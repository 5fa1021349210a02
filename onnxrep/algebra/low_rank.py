"""A 2-D kernel as the product of two: one that runs down into a few channels, and one that runs across out of them.

That is known as the spatial SVD. For a 1x1 kernel it is the usual one of a matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxrep.algebra.axis import Axis


def unfolded(kernel: np.ndarray) -> np.ndarray:
    """As [outputs * width, inputs * height]. The rank of this is the kernel's."""
    return kernel.transpose(0, 3, 1, 2).reshape(len(kernel) * kernel.shape[3], -1)


def refolded(matrix: np.ndarray, width: int, height: int) -> np.ndarray:
    return matrix.reshape(len(matrix) // width, width, -1, height).transpose(0, 2, 3, 1)


class Factors(NamedTuple):
    down: np.ndarray  # [rank, inputs, height, 1]
    across: np.ndarray  # [outputs, rank, 1, width]

    @staticmethod
    def of(kernel: np.ndarray, rank: int) -> Factors:
        """Each is the kernel times a matrix, so that an input or an output whose weights are zero keeps them so."""
        matrix = unfolded(kernel).astype(np.float64)
        is_wide = len(matrix) <= matrix.shape[1]
        tall = matrix.T if is_wide else matrix
        energies, axes = (each[..., ::-1][..., :rank] for each in np.linalg.eigh(tall.T @ tall))
        energies = np.maximum(energies, max(1e-12 * energies[0], 1e-60))
        long = tall @ (axes * energies**-0.25)
        short = tall.T @ (long / energies**0.5)
        across, down = (short, long) if is_wide else (long, short)
        return Factors(refolded(down.T, 1, kernel.shape[2]), refolded(across, kernel.shape[3], 1))

    @property
    def product(self) -> np.ndarray:
        return refolded(unfolded(self.across) @ unfolded(self.down), self.across.shape[3], self.down.shape[2])


def factor_windows(axes: Sequence[Axis]) -> tuple[tuple[Axis, Axis], tuple[Axis, Axis]]:
    """Those of the two factors. A stride is taken as early as it can be."""
    down, across = axes
    first, second = (across, Axis(None)) if across.kernel == 1 else (Axis(across.size), across)
    return (down, first), (Axis(None), second)
