"""Knowing onnxrep's files by their content, where no list names them: 0.1.0 kept none, and a copy may lack it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import message, text_format

from onnxrep.export.caffe.runner import TABLE_SUFFIX
from onnxrep.export.caffe.schema import NetMessage

_KINDS = re.compile(r"(.*?)\.(names\.json|prototxt|caffemodel|cfg|h|mean\.txt|samples\d*\.txt|npy|u8)")
_CONFIG = "[prototxt_file] ./{0}.prototxt\n[caffemodel_file] ./{0}.caffemodel\n[instruction_name] ./{0}\n[net_type] 0\n"
_SAME_RUN = 2  # seconds between two files' times


class Unlisted:
    """A file is ours if it agrees with a table of names, which every export has and nothing else writes."""

    def __init__(self, networks: Path) -> None:
        self.networks = networks

    @cached_property
    def _tables(self) -> dict[str, list[dict[str, Any]]]:
        tables = {}
        for path in self.networks.glob(f"*{TABLE_SUFFIX}"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                rows = json.loads(path.read_bytes())["layers"]
                if rows and all({"layer", "type", "shape", "onnx_tensor"} <= set(row) for row in rows):
                    tables[path.name.removesuffix(TABLE_SUFFIX)] = rows
        return tables

    def is_ours(self, path: Path, content: bytes) -> bool:
        found = _KINDS.fullmatch(path.name)
        with suppress(OSError, ValueError, EOFError, message.DecodeError, text_format.ParseError):
            if found and found[2] in ("npy", "u8"):
                return self._is_dumped(path, len(content))
            if found and found[1] in self._tables:
                return self._is_exported(path, found[1], found[2], content)
        return False

    def _is_dumped(self, path: Path, size: int) -> bool:
        for rows in self._tables.values():
            for row in rows:
                if path.suffix == ".u8" and (row["layer"], row["type"], prod(row["shape"])) == (
                    path.stem,
                    "Input",
                    size,
                ):
                    return (path.parent / f"{rows[-1]['layer']}.npy").exists()
            # A layer's later tops have names of their own, which the table gives as "top".
            shapes = [row["shape"] for row in rows if path.stem in (row["layer"], row.get("top"))]
            if (
                path.suffix == ".npy"
                and shapes
                and all((path.parent / f"{row['layer']}.npy").exists() for row in rows[:2])
            ):
                array = np.load(path, mmap_mode="r")
                if isinstance(array, np.ndarray) and array.dtype == np.float32 and list(array.shape) in shapes:
                    return True
        return False

    def _is_exported(self, path: Path, stem: str, kind: str, content: bytes) -> bool:
        if kind in ("prototxt", "caffemodel"):
            is_text = kind == "prototxt"
            net = text_format.Parse(content, NetMessage()) if is_text else NetMessage.FromString(content)
            net.DiscardUnknownFields()  # Caffe writes more fields than we do
            is_as_written = content == (text_format.MessageToBytes(net) if is_text else net.SerializeToString())
            return is_as_written and {each.name for each in net.layer} == {row["layer"] for row in self._tables[stem]}
        if kind == "cfg":
            return content.startswith(_CONFIG.format(stem).encode())
        if kind == "h":
            return content.startswith(b"/* A detection head, written by onnxrep.")
        if kind == "mean.txt":
            return content == "".join(f"{float(line):.9g}\n" for line in content.split()).encode()
        if kind.startswith("samples"):  # users write these too, and only the time tells theirs from ours
            gap = path.stat().st_mtime - path.with_name(stem + TABLE_SUFFIX).stat().st_mtime
            return abs(gap) <= _SAME_RUN and all(re.match(rb"[-/\d]|\w:\\", line) for line in content.splitlines())
        return True
