"""What the vendors' compilers are told alike: the chip, and fixed sizes."""

from __future__ import annotations

import re
from pathlib import Path

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model
from onnxrep.options import Shapes, StrPath
from onnxrep.targets.read import BUILT_IN, load_target, tomllib


def chip_of(target: StrPath, pattern: str) -> str | None:
    """The first name that fits the pattern: the target's own, or that of one which it extends."""
    load_target(target)  # refuses a damaged file, and a loop
    folder, name = Path(), str(target)
    while name:
        path = BUILT_IN.get(name.lower()) or folder / name
        if re.fullmatch(pattern, path.stem.lower()):
            return path.stem.lower()
        folder, name = path.resolve().parent, tomllib.loads(path.read_text("utf-8-sig")).get("extends", "")
    return None


def fixed_shapes(model: Model, compiler: str) -> Shapes:
    """A dynamic batch becomes 1."""
    if not model.graph.inputs:
        raise OnnxrepError("the model has no input")
    for x in model.graph.inputs:
        if x.shape is None or None in x.shape[1:]:
            sizes = ",".join(str(size or letter) for size, letter in zip(x.shape or (None,) * 4, "1CHWDEFG"))
            name = f"{x.name}:" if len(model.graph.inputs) > 1 else ""
            raise OnnxrepError(
                f"{compiler} needs fixed sizes, and {x.name!r} is dynamic; pass --input-shape {name}{sizes}"
            )
    return {x.name: [size or 1 for size in x.shape] for x in model.graph.inputs if x.shape}
