"""The public names, each imported on first use, so that a command loads only what it needs.

The package's `__init__` says where they are. A pass that a user calls finds `fuse_graph` here, as it lies above it.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

HOMES: dict[str, str] = {}


def find(name: str) -> Any:
    return getattr(import_module(f"onnxrep.{HOMES[name]}"), name)
