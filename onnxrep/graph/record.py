"""onnxrep's entry in a model's metadata: the choices that a later run must respect."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from onnxrep.errors import OnnxrepError

KEY = "onnxrep"
VERSION = 1


def parse_record(metadata: Mapping[str, str]) -> dict[str, Any]:
    if KEY not in metadata:
        return {}
    try:
        record = json.loads(metadata[KEY])
        newer = record.pop("version") > VERSION
        record["kept"] = set() if newer else set(record.get("kept", ()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise OnnxrepError(f"the model's {KEY!r} metadata entry is damaged") from None
    if newer:
        raise OnnxrepError("the model was written by a newer onnxrep; upgrade to read it")
    return record


def format_record(record: Mapping[str, Any]) -> str:
    return json.dumps({"version": VERSION, **record}, sort_keys=True, ensure_ascii=False)
