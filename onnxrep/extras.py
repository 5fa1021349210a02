"""Libraries that the core install does not have."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxrep.errors import OnnxrepError


def install_hint(extra: str) -> str:
    return f"in onnxrep's folder, run: pip install '.[{extra}]'"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports of an extra's libraries."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise OnnxrepError(f"this needs {error.name}, from the {extra!r} extra; {install_hint(extra)}") from None
