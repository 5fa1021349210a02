"""Writing the built model and its header, only in the place of onnxrep's own."""

from __future__ import annotations

import zlib
from contextlib import ExitStack
from pathlib import Path

from onnxrep.graph.write import atomic_write, require_replaceable, require_writable
from onnxrep.options import StrPath

MARK = "built by onnxrep"  # the model's custom string, which the runtime can query


def header_of(output: StrPath) -> Path:
    return Path(f"{Path(output)}.h")


def require_model_path(output: StrPath) -> None:
    require_writable(output)
    require_replaceable(Path(output), _is_our_model, "an RKNN model that onnxrep built")


def require_header_path(output: StrPath) -> None:
    require_writable(header_of(output))
    require_replaceable(header_of(output), _is_our_header, "a header as onnxrep wrote it")


def write_files(output: StrPath, model: bytes, header: str | None, warnings: list[str]) -> list[Path]:
    """Neither is put in place until both are written. An earlier model's header is removed."""
    require_model_path(output)
    files = {Path(output): model}
    if header is not None:
        require_header_path(output)
        files[header_of(output)] = _signed(header.encode())
    with ExitStack() as writing:
        for path, content in files.items():
            stream = writing.enter_context(atomic_write(path))
            stream.write(content)
            stream.flush()
    if header is None and (stale := header_of(output)).is_file():
        if _is_our_header(stale):
            stale.unlink()
        else:
            warnings.append(f"{stale} is not onnxrep's to remove, and does not describe this model")
    return list(files)


def _is_our_model(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"RKNN" and MARK.encode() in stream.read()


def _signed(text: bytes) -> bytes:
    return text + b"/* Unless it is edited, onnxrep may replace this file: %08x */\n" % zlib.crc32(text)


def _is_our_header(path: Path) -> bool:
    content = path.read_bytes().replace(b"\r\n", b"\n")
    return content == _signed(content[: -len(_signed(b""))])
