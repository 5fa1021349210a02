"""The vendors' compilers behind one function, with a cache. A driver is a module beside this one.

It has `CHIPS`, and a context manager `compiler()` that gives a function from a model and a chip to an Outcome. With
`insists=True`, that function may change the compiler's settings until the model builds.
"""

from __future__ import annotations

import hashlib
import json
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import onnx

DRIVERS = ("rockchip", "sophgo")
CACHE = Path(tempfile.gettempdir(), "onnxrep-chips")  # delete it after changing a compiler


class Outcome(NamedTuple):
    error: str = ""  # why the model does not build
    on_cpu: list[str] = []  # noqa: RUF012; the kinds of the layers there, but for a first or last Reshape
    cycles: int = 0
    kilobytes: int = 0


class Compilers(ExitStack):
    """Starts a compiler when it is first needed."""

    def __init__(self) -> None:
        super().__init__()
        self._drivers = {chip: driver for driver in map(import_module, DRIVERS) for chip in driver.CHIPS}
        self._running = {}

    def build(self, model: onnx.ModelProto, chip: str, insists: bool = False) -> Outcome:
        file = CACHE / f"{hashlib.sha1(model.SerializeToString()).hexdigest()}-{chip}{'-insisting' * insists}.json"
        if not file.exists():
            if (driver := self._drivers[chip]) not in self._running:
                self._running[driver] = self.enter_context(driver.compiler())
            CACHE.mkdir(exist_ok=True)
            file.write_text(json.dumps(self._running[driver](model, chip, insists)))
        return Outcome(*json.loads(file.read_text()))
