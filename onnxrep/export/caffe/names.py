"""Names that the mapper accepts, and that are safe as file names too."""

from __future__ import annotations

import re
from collections import Counter

LONGEST_NAME = 31
DIRECTIVES = ("_cpu", "_report", "_hp")  # to the mapper: run on the CPU, be an output, use 16 bits


class CaffeNames:
    """Hands out names that differ in more than their case. A long one keeps its end, where ONNX names differ most."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._tries: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"_output(_0)?$", "", re.sub(r"[^A-Za-z0-9]+", "_", _without_echoes(wish))).strip("_")
        key = _fitted(stem).lower()
        while True:
            self._tries[key] += 1
            name = _fitted(stem if self._tries[key] == 1 else f"{stem}_{self._tries[key]}")
            if name.lower() not in self._taken and not name.lower().endswith(DIRECTIVES):
                self._taken.add(name.lower())
                return name


def _without_echoes(path: str) -> str:
    """PyTorch repeats a scope in the next one, as in /layer1/layer1.0/conv."""
    scopes = path.split("/")
    return "/".join(scope for scope, inner in zip(scopes, [*scopes[1:], ""]) if not inner.startswith(f"{scope}."))


def _fitted(name: str) -> str:
    if len(name) > LONGEST_NAME and (whole_words := re.search(r"_([A-Za-z].*)", name[-LONGEST_NAME - 1 :])):
        return whole_words[1]
    name = name[-LONGEST_NAME:].lstrip("_")
    return name if name[:1].isalpha() else "n" + name[1 - LONGEST_NAME :]
