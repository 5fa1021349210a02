"""Putting a result on disk so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from onnxrep.errors import OnnxrepError
from onnxrep.graph.read import PROTOBUF_LIMIT, read_model
from onnxrep.graph.save import Snapshot


def require_writable(path: Path, needed: Collection[Path] = ()) -> None:
    """Fail before the work rather than after it, and rather than overwrite a file that is `needed`."""
    if os.path.realpath(path) in map(os.path.realpath, needed):
        raise OnnxrepError(f"cannot write {path}: that would overwrite a model or its data")
    if os.path.isdir(path):
        raise OnnxrepError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise OnnxrepError(f"cannot write {path}: there is no folder {path.parent}")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise OnnxrepError(f"cannot write {path}: permission denied")


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        yield scratch
    except OSError as error:
        raise OnnxrepError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose content replaces the file once it is complete."""
    require_writable(path)
    with _scratch_beside(path) as scratch:
        if path.exists() and not path.is_file():  # a device or a pipe is written to, never replaced
            with path.open("wb") as stream:
                yield stream
            return
    path = path.resolve()
    with _scratch_beside(path) as scratch:
        with scratch.open("xb") as stream:
            yield stream
        if path.exists():
            scratch.chmod(path.stat().st_mode)
        scratch.replace(path)


def write_model(result: Snapshot, path: Path, needed: Collection[Path] = (), limit: int = PROTOBUF_LIMIT) -> None:
    """Write one file, or past `limit` a model and a data file. The files in `needed` are left as they are."""
    stale = _own_data_files(path)
    if result.byte_size <= limit:
        with atomic_write(path) as stream:
            result.write(stream)
    else:
        stale -= {_write_with_data(result, path)}
    for file in stale - set(needed):
        with suppress(OSError):
            file.unlink()


def _write_with_data(result: Snapshot, path: Path) -> Path:
    with _scratch_beside(path) as scratch:
        with scratch.open("xb") as stream:
            places = result.write_data(stream)
        # The old model needs its data until the new one has replaced it, so other content is never overwritten.
        names = (path.with_name(f"{path.name}.{n}.data" if n else f"{path.name}.data") for n in count())
        data = next(name for name in names if not os.path.lexists(name) or filecmp.cmp(name, scratch, shallow=False))
        with atomic_write(path) as stream:
            stream.write(result.with_external_data(data.name, places).SerializeToString())
            stream.flush()
            scratch.replace(data)
    return data.resolve()


def _own_data_files(path: Path) -> set[Path]:
    """The data files that bear the name of the model now at `path`, and that it uses."""
    pattern = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
    with suppress(OnnxrepError, OSError):
        names = {name for name in os.listdir(path.parent) if pattern.fullmatch(name)}
        if names and path.is_file():
            used = {entry.value for t in read_model(path)[0].graph.initializer for entry in t.external_data}
            return {path.parent.resolve() / name for name in names & used}
    return set()
