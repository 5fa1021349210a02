"""Opening a model file and locating its tensors' bytes, with a clear word for each way in which it can be damaged."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from pathlib import Path
from weakref import WeakSet

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper

from onnxrep.errors import OnnxrepError
from onnxrep.graph.carried import with_record
from onnxrep.graph.storage import NUMPY_TYPES, Extent, File
from onnxrep.graph.wire import read_without_weights

PROTOBUF_LIMIT = 2**31 - 1
_PARSED_WHOLE = 4 << 20  # below this, stepping over the weights costs more than it saves
_ELEMENT_TYPES = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive such as a PyTorch checkpoint; export it with torch.onnx.export first",
    b"\x80\x02": "a pickle such as a PyTorch checkpoint; export it with torch.onnx.export first",
    b"\x80\x04": "a pickle such as a PyTorch checkpoint; export it with torch.onnx.export first",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the model",
    b"\x89HDF": "an HDF5 file such as a Keras model; convert it with tf2onnx first",
    b"\x1f\x8b": "gzip-compressed; unpack it first",
    b"<!doctype html": "a web page; the download did not fetch the model",
}
_opened: ContextVar[WeakSet[File]] = ContextVar("opened")


@contextmanager
def closing_models() -> Iterator[None]:
    """The files of the models that are read in this block are closed at its end, not when a graph is collected."""
    token = _opened.set(WeakSet())
    try:
        yield
    finally:
        close_models()
        _opened.reset(token)


def close_models() -> None:
    for file in _opened.get(WeakSet()):
        file.stream.close()


def read_model(path: Path) -> tuple[ModelProto, dict[int, Extent]]:
    """The model, and by index the initializers whose bytes were left in the file."""
    try:
        file = File(path.open("rb"))
        _opened.get(WeakSet()).add(file)
        if not stat.S_ISREG(os.fstat(file.stream.fileno()).st_mode):  # a pipe cannot seek
            file = File(io.BytesIO(file.stream.read(PROTOBUF_LIMIT)))
        head = file.stream.read(32)
        size = file.stream.seek(0, 2)
    except OSError as error:
        raise OnnxrepError(f"cannot read {path}: {error.strerror}") from None
    if not size:
        raise OnnxrepError(f"{path} is empty")
    for magic, what in _OTHER_FORMATS.items():
        if head.lower().startswith(magic.lower()):
            raise OnnxrepError(f"{path} is not an ONNX model but {what}")
    if size > PROTOBUF_LIMIT:
        raise OnnxrepError(f"{path} is over 2 GB, which an ONNX file cannot be; save it with external data")
    try:
        file.stream.seek(0)
        if size < _PARSED_WHOLE:
            return with_record(ModelProto.FromString(file.stream.read())), {}
        proto, places = read_without_weights(file.stream, size)
    except DecodeError:
        starts_right = head[0] == ModelProto.IR_VERSION_FIELD_NUMBER << 3
        raise OnnxrepError(f"{path} is {'truncated or damaged' if starts_right else 'not an ONNX model'}") from None
    proto = with_record(proto)
    return proto, {i: Extent(proto.graph.initializer[i], file, *place) for i, place in places.items()}


def locate_external(tensor: TensorProto, model_path: Path | None) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, about = entries.get("location", ""), f"the external data of {tensor.name!r}"
    if model_path is None:
        raise OnnxrepError(f"{about} is not loaded; pass the model's path, or load it with its data")
    try:
        path = (model_path.parent / location).resolve()
        # A download cache links both the model and its data into one store, so the model's real folder counts too.
        folders = (model_path.parent.resolve(), model_path.resolve().parent)
        if os.path.isabs(location) or not any(path.is_relative_to(folder) for folder in folders):
            raise OnnxrepError(f"{about} is at {location!r}, outside the model's folder")
        if not path.is_file():
            raise OnnxrepError(f"{about} is missing: there is no file {location!r} beside the model")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", _expected_bytes(tensor) or size - offset))
    except (ValueError, TypeError, OSError):
        raise OnnxrepError(f"{about} has an unusable location, offset or length") from None
    if min(offset, length) < 0 or offset + length > size:
        raise OnnxrepError(f"{about} runs past the end of {location!r}, which may be truncated")
    header = TensorProto()
    header.CopyFrom(tensor)
    header.ClearField("external_data")
    header.ClearField("data_location")
    return Extent(header, str(path), offset, length)


def _expected_bytes(tensor: TensorProto) -> int | None:
    return prod(tensor.dims) * NUMPY_TYPES[tensor.data_type].itemsize if tensor.data_type in NUMPY_TYPES else None


def require_sound(data: TensorProto | Extent, name: str) -> None:
    """The declared shape must be the size of the bytes that are there."""
    tensor = data.header if isinstance(data, Extent) else data
    dims = tuple(tensor.dims)
    if tensor.data_type not in _ELEMENT_TYPES:
        raise OnnxrepError(f"the tensor {name!r} has no known element type")
    if tensor.data_type not in NUMPY_TYPES:
        held = data.length if isinstance(data, Extent) else tensor.ByteSize()
        sound = prod(dims) <= 8 * held
    elif isinstance(data, Extent) or tensor.HasField("raw_data"):
        sound = prod(dims) * NUMPY_TYPES[tensor.data_type].itemsize == (
            data.length if isinstance(data, Extent) else len(tensor.raw_data)
        )
    else:
        sound = prod(dims) == len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    if not sound or min(dims, default=0) < 0 or len(dims) > 32:
        raise OnnxrepError(f"the tensor {name!r} declares the shape {list(dims[:32])}, which its data does not have")
