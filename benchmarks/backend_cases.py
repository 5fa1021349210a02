"""Run the onnx package's backend test cases through `fuse`: each must come out equivalent or be refused clearly.

Each runs twice: as it is, and with every input but the first stored as a weight, which gives the passes more to do.
The judge is onnxruntime on the case's own data, or on seeded data for the stored models.
Exits with 1 if a result differs or an error is not ours.
"""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import model as model_cases
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.loader import DATA_DIR

import onnxrep
from onnxrep.cli.show import show_table
from onnxrep.graph.session import open_session
from onnxrep.runtime.feeds import Inputs

Feed = dict[str, Any]


def cases() -> Iterator[tuple[str, onnx.ModelProto, Feed]]:
    for case in (*node_cases.collect_testcases(None), *model_cases.collect_testcases()):
        if case.model is not None and case.data_sets:
            yield case.name, case.model, dict(zip((info.name for info in case.model.graph.input), case.data_sets[0][0]))
    for path in sorted(Path(DATA_DIR).rglob("*.onnx")):
        model = onnx.load(path)
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [info for info in model.graph.input if info.name not in weights]
        yield str(path), model, next(next(Inputs().rounds(inputs)))


def with_weights(model: onnx.ModelProto, feed: Feed) -> tuple[onnx.ModelProto, Feed]:
    stored = {name: value for name, value in list(feed.items())[1:] if isinstance(value, np.ndarray | np.generic)}
    baked = onnx.ModelProto.FromString(model.SerializeToString())
    del baked.graph.input[:]
    baked.graph.input.extend(info for info in model.graph.input if info.name not in stored)
    baked.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items())
    return baked, {name: value for name, value in feed.items() if name not in stored}


def outputs(model: onnx.ModelProto, feed: Feed) -> list[Any] | None:
    arrays = {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in feed.items()}
    try:
        return open_session(model.SerializeToString()).run(None, arrays)
    except Exception:
        return None


def same(a: Any, b: Any) -> bool:
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray) and a.dtype.kind == "f":
        tolerance = 1e-2 if a.itemsize == 2 else 1e-4
        return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance / 10, equal_nan=True)
    return np.array_equal(a, b)


def verdict(model: onnx.ModelProto, feed: Feed) -> str:
    try:
        try:
            fused = onnxrep.fuse(model)
        except onnxrep.CannotCheck:
            fused = onnxrep.fuse(model, verify=False)
    except onnxrep.Mismatch:
        return "FAILED its own check"
    except onnxrep.OnnxrepError:
        return "refused"
    if any(warning.startswith("Left out") for warning in fused.report.warnings):
        return "FAILED its own check"
    if any("training mode" in note for note in fused.report.notes):
        return "turned into its inference form"
    done = "rewritten" if fused.report.rewrites else "not rewritten"
    expected = outputs(model, feed)
    if expected is None:
        return f"{done}; onnxruntime cannot run the source on the case's data"
    if not same(expected, outputs(model, feed)):
        return f"{done}; the source is random"
    return f"{done}; equal" if same(expected, outputs(fused.model, feed)) else "FAILED: differs"


def main() -> None:
    warnings.simplefilter("ignore")
    counts: tuple[Counter[str], ...] = (Counter(), Counter())
    for name, model, feed in cases():
        for count, variant in zip(counts, ((model, feed), with_weights(model, feed))):
            found = verdict(*variant)
            count[found] += 1
            if found.startswith("FAILED"):
                print(name, found, file=sys.stderr)
    kinds = sorted(counts[0] + counts[1])
    show_table(("outcome", "as it is", "with weights"), [[kind, *(str(c[kind]) for c in counts)] for kind in kinds])
    sys.exit(any(kind.startswith("FAILED") for kind in kinds))


if __name__ == "__main__":
    main()
