"""Just enough of protobuf's wire format to step over a model's weights, which its library would copy twice."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from onnxrep.graph.storage import LARGE_BYTES

GRAPH = ModelProto.GRAPH_FIELD_NUMBER
INITIALIZER = GraphProto.INITIALIZER_FIELD_NUMBER
RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def prefix(field: int, length: int) -> bytes:
    """What precedes `length` bytes of a message or bytes field whose number is below 16."""
    encoded = bytearray([field << 3 | _DELIMITED])
    while length > 127:
        encoded.append(length & 127 | 128)
        length >>= 7
    return bytes([*encoded, length])


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] > 127:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


def _fields(stream: IO[bytes], start: int, end: int, wanted: int) -> Iterator[tuple[int, int, int]]:
    """Where each occurrence of one delimited field starts, where its content does, and where it ends."""
    while start < end:
        stream.seek(start)
        head = stream.read(20)
        try:
            tag, at = _varint(head, 0)
            if tag & 7 in (0, _DELIMITED):
                number, at = _varint(head, at)
            length = number if tag & 7 == _DELIMITED else _FIXED_WIDTHS[tag & 7] if tag & 7 else 0
        except (IndexError, KeyError):
            raise DecodeError("a field is cut short or of no known kind") from None
        if start + at + length > end or tag < 8:
            raise DecodeError("a field runs past the end")
        if tag == wanted << 3 | _DELIMITED:
            yield start, start + at, start + at + length
        start += at + length


def _read(stream: IO[bytes], start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def read_without_weights(stream: IO[bytes], size: int) -> tuple[ModelProto, dict[int, tuple[int, int]]]:
    """The model without its large initializers' bytes, and their offset and length by initializer index."""
    extents: dict[int, tuple[int, int]] = {}
    model, index, model_at = ModelProto(), 0, 0
    for graph_field, at, graph_end in _fields(stream, 0, size, GRAPH):
        model.MergeFromString(_read(stream, model_at, graph_field))
        model_at, pieces = graph_end, []
        for field, start, end in _fields(stream, at, graph_end, INITIALIZER):
            raw = list(_fields(stream, start, end, RAW_DATA)) if end - start > 4 * LARGE_BYTES else []
            if len(raw) == 1:
                raw_field, raw_start, raw_end = raw[0]
                header = _read(stream, start, raw_field) + _read(stream, raw_end, end)
                pieces += [_read(stream, at, field), prefix(INITIALIZER, len(header)), header]
                extents[index], at = (raw_start, raw_end - raw_start), end
            index += 1
        model.graph.MergeFromString(b"".join([*pieces, _read(stream, at, graph_end)]))
    model.MergeFromString(_read(stream, model_at, size))
    return model, extents
