"""Putting a set of files into folders: all of them or none, and only in the place of onnxrep's own."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from onnxrep.errors import OnnxrepError
from onnxrep.export.caffe.unlisted import Unlisted

LIST = ".onnxrep-files.json"  # in each folder: the SHA-256 of what was written there, by name


def require_folder(path: Path) -> None:
    existing = next(each for each in (path.absolute(), *path.absolute().parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        cause = "permission denied" if existing.is_dir() else f"{existing} is not a folder"
        raise OnnxrepError(f"cannot write into {path}: {cause}")


class Delivery:
    """Files are set aside as they are added, and take their places when the block ends without an error."""

    def __init__(self, needed: Collection[Path], networks: Path) -> None:
        """`needed` are the run's own inputs, and `networks` is where earlier exports lie."""
        self._needed, self._unlisted = set(map(os.path.realpath, needed)), Unlisted(networks)
        self._undo = ExitStack()
        self._lists: dict[Path, dict[str, str]] = {}
        self._scratch: dict[Path, Path] = {}
        self._waiting: dict[Path, Path] = {}
        self._retired: list[Path] = []

    def __enter__(self) -> Delivery:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with self._undo:
                if error is None:
                    self._finish()
        except OSError as failure:
            error = failure
        if isinstance(error, OSError):
            raise OnnxrepError(f"cannot write {error.filename or 'the files'}: {error.strerror or error}") from None

    def add(self, folder: Path, files: Iterable[tuple[str, bytes]]) -> None:
        home = self._open(folder)
        for name, content in files:
            digest = hashlib.sha256(content).hexdigest()
            if objection := self._objection(home / name, digest):
                raise OnnxrepError(f"cannot write {folder / name}: {objection}; move it, or choose another folder")
            self._set_aside(home / name, content)
            self._lists[home][name] = digest

    def retire(self, path: Path) -> bool:
        """Have an earlier run's file removed. False if one stays."""
        path = self._open(path.parent) / path.name
        if self._objection(path):
            return False
        self._retired.append(path)
        self._lists[path.parent].pop(path.name, None)
        return True

    def _open(self, folder: Path) -> Path:
        folder = Path(os.path.realpath(folder))
        if folder not in self._lists:
            for each in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
                each.mkdir(exist_ok=True)
                self._undo.callback(_remove_if_empty, each)
            self._lists[folder] = _read_list(folder / LIST)
            scratch = tempfile.TemporaryDirectory(prefix=".onnxrep", dir=folder)
            self._scratch[folder] = Path(self._undo.enter_context(scratch))
        return folder

    def _objection(self, path: Path, new_digest: str = "") -> str | None:
        if not os.path.lexists(path):
            return None
        if os.path.realpath(path) in self._needed:
            return "that would overwrite a model or its data"
        if not path.is_file() or not os.access(path, os.R_OK | os.W_OK):
            return "permission denied" if path.is_file() else "something other than a file has that name"
        content, listed = path.read_bytes(), self._lists[path.parent].get(path.name)
        if not content or hashlib.sha256(content).hexdigest() in (listed, new_digest):
            return None
        if listed:
            return "it was changed after onnxrep wrote it"
        return None if self._unlisted.is_ours(path, content) else "a file that onnxrep did not write has that name"

    def _set_aside(self, path: Path, content: bytes) -> None:
        self._waiting[path] = self._scratch[path.parent] / path.name
        self._waiting[path].write_bytes(content)

    def _finish(self) -> None:
        for folder, digests in self._lists.items():
            self._set_aside(folder / LIST, json.dumps({"sha256": digests}, indent=1, sort_keys=True).encode())
        for path in self._retired:
            path.unlink(missing_ok=True)
        for path, ready in self._waiting.items():
            if path.exists():
                shutil.copymode(path, ready)
            if path.is_symlink():  # the link stays, and may lead to another disk
                shutil.move(ready, path.resolve())
            else:
                ready.replace(path)


def _read_list(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes())["sha256"]) if os.path.lexists(path) and path.stat().st_size else {}
    except (ValueError, KeyError, TypeError):
        raise OnnxrepError(f"{path} is not onnxrep's list of its files, or is damaged; move it") from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
