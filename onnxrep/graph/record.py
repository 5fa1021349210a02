"""onnxrep's entry in a model's metadata: the choices that a later run must respect."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from onnxrep.errors import OnnxrepError

KEY = "onnxrep"
VERSION = 2


def parse_record(metadata: Mapping[str, str]) -> dict[str, Any]:
    if KEY not in metadata:
        return {}
    try:
        record = json.loads(metadata[KEY])
        version = record.pop("version")
        if version > VERSION:
            raise OnnxrepError("the model was written by a newer onnxrep; upgrade to read it")
        if version < 2:
            _migrate_from_1(record)
        record["kept"] = set(record.get("kept", ()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise OnnxrepError(f"the model's {KEY!r} metadata entry is damaged") from None
    return record


def _migrate_from_1(record: dict[str, Any]) -> None:
    """Version 1 had no range. Its readers fed 0 to 255 if any number was above 1, and otherwise 0 to 1."""
    if steps := record.get("preprocessing"):
        changes_values = any(steps["mean"]) or any(std != 1 for std in steps["std"])
        largest = max(map(abs, (*steps["mean"], *steps["std"])))
        steps["pixel_range"] = 255 if largest > 1 else 1 if changes_values else None


def format_record(record: Mapping[str, Any]) -> str:
    return json.dumps({"version": VERSION, **record}, sort_keys=True, ensure_ascii=False)
