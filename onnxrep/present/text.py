"""Names from a model are text: never markup, and never control codes."""

from __future__ import annotations


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
