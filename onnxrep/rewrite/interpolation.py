"""Any Resize of an image of fixed size, as one matrix for its rows and one for its columns."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.ops.resize import Resize
from onnxrep.rewrite.build import DYNAMIC, zeros
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.legal import require_lowerable

ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}
_BY_LENGTH = ("align_corners", "half_pixel_symmetric")
_ROTATION = [0, 2, 3, 1]


def coordinates(transform: str, size: int, scale: float, length: int = 0, kind: type = np.float64) -> np.ndarray:
    """Where in the input each output pixel lies."""
    at: np.ndarray = np.arange(length or int(size * scale), dtype=kind)
    scale = kind(scale)
    if transform == "asymmetric":
        return at / scale
    if transform == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    if transform == "align_corners" or (transform == "pytorch_half_pixel" and len(at) == 1):
        return at * (size - 1) / max(len(at) - 1, 1)
    if transform in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
        return (at + 0.5) / scale - 0.5
    raise Refusal(f"no convolution has the coordinates of {transform}")


def tap_weights(resize: Resize, distance: np.ndarray) -> np.ndarray:
    """Of linear or cubic interpolation."""
    d, a = np.abs(distance), resize.cubic_coefficient
    if resize.mode != "cubic":
        return (1 - d).clip(0)
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


def by_matrices(node: Node, new: Draft, scales: list[float]) -> Tensor:
    """Each axis takes the place of the channels in turn, for a 1x1 Conv. If they cannot, the taps are gathered."""
    x, resize = node.inputs[0], Resize.of(node)
    if x.rank != 4:
        raise Refusal("only an image is resized by matrices")
    rows, columns = map(partial(_matrix, resize), (x.shape or ())[2:], (node.output.shape or ())[2:], scales)
    turns = new.context.target.constraints("Transpose") or {}
    if _ROTATION in turns.get("image_orders", turns.get("orders", [_ROTATION])):
        for matrix in (rows, columns):
            x = _mixed(new, new.op("Transpose", x, perm=_ROTATION), matrix)
        x = new.op("Transpose", x, perm=_ROTATION)
    else:
        x = _gathered(new, _gathered(new, x, columns, 3), rows, 2)
    require_lowerable(new)
    return x


def _matrix(resize: Resize, size: int | None, length: int | None, scale: float) -> np.ndarray:
    if size is None or length is None:
        raise Refusal(DYNAMIC)
    if abs(size * scale - length) > 1e-4 and (length in (1, size) or resize.transform in _BY_LENGTH):
        raise Refusal("runtimes disagree on a scale that gives no whole size")
    if resize.antialias or (resize.mode == "cubic" and resize.excludes_outside):
        raise Refusal("antialias and exclude_outside weigh the pixels at the edges differently")
    matrix = zeros(length, size)
    at = coordinates(resize.transform, size, scale, length) if scale != 1 else np.arange(size)
    if resize.mode == "nearest":
        rounded = ROUNDINGS[resize.rounding]
        single = coordinates(resize.transform, size, scale, length, np.float32)
        if scale != 1 and (rounded(at) != rounded(single)).any():
            raise Refusal("a pixel lies just between two, where a runtime's rounding decides")
        matrix[np.arange(len(at)), rounded(at).clip(0, size - 1).astype(int)] = 1
        return matrix
    for offset in (-1, 0, 1, 2):
        tap = np.floor(at) + offset
        matrix[np.arange(len(at)), tap.clip(0, size - 1).astype(int)] += tap_weights(resize, at - tap)
    return matrix


def _mixed(new: Draft, x: Tensor, matrix: np.ndarray) -> Tensor:
    is_identity = len(matrix) == matrix.shape[1] and np.array_equal(matrix, np.eye(len(matrix)))
    return x if is_identity else new.op("Conv", x, matrix[:, :, None, None], kernel_shape=[1, 1])


def _gathered(new: Draft, x: Tensor, matrix: np.ndarray, axis: int) -> Tensor:
    taps = np.argsort(matrix == 0, axis=1, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
    along = [-1 if each == axis else 1 for each in range(4)]
    terms = [
        new.op("Mul", new.op("Gather", x, places.astype(np.int64), axis=axis), weights.reshape(along))
        for places, weights in zip(taps.T, np.take_along_axis(matrix, taps, 1).T)
    ]
    return reduce(lambda a, b: new.op("Add", a, b), terms)
