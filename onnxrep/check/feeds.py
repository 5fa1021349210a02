"""Seeded inputs for a model, at sizes that it is likely to accept."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxrep.errors import CannotCheck, OnnxrepError, first_line
from onnxrep.graph import Model, Snapshot
from onnxrep.graph.inputs import by_input_name, require_fit
from onnxrep.graph.ir import Shape
from onnxrep.preprocess import Preprocessing, image_input

Feed = dict[str, Any]
InputData = Mapping[str, np.ndarray] | str | os.PathLike[str]
MOST_ELEMENTS = 1 << 28
# Each is a batch size, then the sizes of the other dynamic axes in turn. Odd sizes come first in the second round,
# because strides go wrong there; the later ones suit networks that need multiples of their stride or a fixed size.
_FIRST = [(1, 64, 96), (1, 128, 128), (1, 224, 224), (1, 256, 256), (1, 320, 320), (1, 384, 384), (1, 512, 512),
          (1, 640, 640), (1, 32, 32), (1, 3, 3), (1, 1, 1), (2, 2, 2), (1, 16000, 1)]  # fmt: skip
_SECOND = [(2, 67, 45), (1, 67, 45), (2, 96, 64), (2, 128, 192), (1, 128, 192), (1, 256, 320), (1, 448, 448)]
_MIXING_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Shape"})
_SIGN_BLIND_OPS = frozenset(
    {"Add", "Sub", "Sum", "Mul", "Div", "BatchNormalization", "AveragePool", "Pad", "Slice", "Concat", "Gather"}
    | {"Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Split", "SpaceToDepth"}
)


@dataclass(frozen=True)
class Inputs:
    """What the user said about the check's inputs."""

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    data: InputData | None = None
    scales: Mapping[str, float] = field(default_factory=dict)  # of the random values, which are otherwise 0 to 1
    inferred: Mapping[str, Shape | None] = field(default_factory=dict)  # which may say more than the model declares

    @staticmethod
    def for_model(model: Model, shapes: Mapping[str, Sequence[int]], data: InputData | None) -> Inputs:
        steps = Preprocessing.recorded(model)
        scales = {image_input(model)[0].name: 255} if steps and steps.takes_levels else {}
        return Inputs(shapes, data, scales, {tensor.name: tensor.shape for tensor in model.graph.inputs})

    def signed(self, feed: Feed) -> Feed | None:
        """The feed with its random matrices and images spread from -4 to 4, if it has any."""
        if self.data is not None or self.scales:
            return None
        floats = {n: a for n, a in feed.items() if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.ndim > 1}
        return feed | {name: 8 * array - 4 for name, array in floats.items()} if floats else None

    def rounds(self, inputs: Sequence[onnx.ValueInfoProto]) -> Iterator[Iterator[Feed]]:
        """For each size to check at, the feeds to try until the model accepts one."""
        by_name = {info.name: info for info in inputs}
        shapes, given = by_input_name(self.shapes, by_name, "--test-input-shape"), _arrays(self.data, by_name)
        stated = (*shapes.items(), *((name, array.shape) for name, array in given.items()))
        for name, shape in stated:
            require_fit(by_name[name], shape)
        bound = {
            dim.dim_param: size
            for name, shape in stated
            for dim, size in zip(by_name[name].type.tensor_type.shape.dim, shape)
        }
        tried: set[tuple[Any, ...]] = set()

        def feeds(candidates: Sequence[tuple[int, ...]], seed: int) -> Iterator[Feed]:
            for sizes in candidates:
                named = dict(bound)
                chosen = {
                    n: shapes.get(n) or _shape(info, self.inferred.get(n), sizes, named)
                    for n, info in by_name.items()
                    if n not in given
                }
                key = tuple(map(tuple, chosen.values()))
                if key in tried or (tried and sum(map(prod, key)) > MOST_ELEMENTS):
                    continue
                tried.add(key)
                rng = np.random.default_rng(seed)
                feed = {name: _random(by_name[name], shape, rng) for name, shape in chosen.items()}
                feed |= {name: feed[name] * scale for name, scale in self.scales.items() if name in feed}
                yield feed | given
                whole = {n: a for n, a in feed.items() if isinstance(a, np.ndarray) and a.dtype.kind in "iu"}
                for fill in (1, 0) if whole else ():  # an integer is often an index, a length or a divisor
                    yield feed | {name: np.full_like(array, fill) for name, array in whole.items()} | given

        yield feeds(_FIRST, 0)
        yield feeds([*_SECOND, *((2, *sizes[1:]) for sizes in _FIRST[1:8])], 1)


def minds_the_sign(model: Snapshot) -> bool:
    """Whether an input meets a non-linearity before any weights, which would make negative values of positive ones."""
    graph = model.skeleton.graph
    unmixed = {info.name for info in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type not in _MIXING_OPS and not unmixed.isdisjoint(node.input):
            if node.op_type not in _SIGN_BLIND_OPS:
                return True
            unmixed.update(node.output)
    return False


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """An .npz by key, or an .npy under the empty name."""
    try:
        loaded = np.load(path, allow_pickle=False)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise OnnxrepError(f"cannot read {path}: {error.strerror or first_line(error)}") from None
    except (ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        raise OnnxrepError(f"{path} is not an .npz file of plain arrays") from None


def _arrays(data: InputData | None, inputs: Mapping[str, onnx.ValueInfoProto]) -> dict[str, np.ndarray]:
    arrays = dict(data) if isinstance(data, Mapping) else {} if data is None else read_arrays(data)
    if list(arrays) == ["arr_0"] and "arr_0" not in inputs:
        arrays = {"": arrays["arr_0"]}
    try:
        return {
            n: np.asarray(a, _dtype(inputs[n].type)) for n, a in by_input_name(arrays, inputs, "--input-data").items()
        }
    except ValueError as error:
        raise OnnxrepError(f"--input-data does not have the input's type: {first_line(error)}") from None


def _shape(info: onnx.ValueInfoProto, inferred: Shape | None, sizes: Sequence[int], named: dict[str, int]) -> list[int]:
    kind = info.type
    while (held := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, held).elem_type
    dims = list(kind.tensor_type.shape.dim) or [onnx.TensorShapeProto.Dimension() for _ in inferred or ()]
    shape, turn = [], 0
    for axis, (dim, known) in enumerate(zip(dims, inferred or [None] * len(dims))):
        if known or dim.dim_value > 0:
            shape.append(known or dim.dim_value)
            continue
        is_colour = axis == 1 and len(dims) == 4 and dims[3].dim_value not in (1, 3)
        size = sizes[0] if axis == 0 else 3 if is_colour else sizes[1 + turn % 2]
        turn += axis > 0 and not is_colour
        shape.append(named.setdefault(dim.dim_param, size) if dim.dim_param not in ("", "?") else size)
    return shape


def _dtype(kind: onnx.TypeProto) -> np.dtype:
    try:
        return helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    except KeyError:
        raise CannotCheck("cannot make up a value for an input that is not a tensor of a known type") from None


def _random(info: onnx.ValueInfoProto, shape: Sequence[int], rng: np.random.Generator) -> Any:
    if prod(shape) > MOST_ELEMENTS:
        raise CannotCheck(f"the input {info.name!r} has over {MOST_ELEMENTS:,} elements")
    return _value(info.type, shape, rng)


def _value(kind: onnx.TypeProto, shape: Sequence[int], rng: np.random.Generator) -> Any:
    if kind.HasField("sequence_type"):
        return [_value(kind.sequence_type.elem_type, shape, rng) for _ in range(3)]
    if kind.HasField("optional_type"):
        return _value(kind.optional_type.elem_type, shape, rng)
    dtype = _dtype(kind)
    if dtype.kind in "iubO":
        lowest = int(prod(shape) == 1)  # a lone integer is often a step, and onnxruntime dies dividing by zero
        whole = np.asarray(rng.integers(lowest, 256 if dtype == np.uint8 else 2, tuple(shape)))
        return whole.astype(str).astype(object) if dtype.kind == "O" else whole.astype(dtype)
    return np.asarray(rng.random(tuple(shape), np.float32)).astype(dtype, copy=False)
