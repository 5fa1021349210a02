"""tpu-mlir in INT8, with its defaults. ONNXREP_SOPHGO_PYTHON names its Python.

An outcome's `cycles` are its estimate of the run time in nanoseconds, or 0 where it gives none.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from compilers import Outcome

CHIPS = ("bm1684x", "bm1688")
TOLERANCE = 1e-3  # of an output's largest magnitude
_COMPLAINT = re.compile(r"^(?! ).*(?:Error|Assertion|ASSERT|UNREACHABLE|error:|[Nn]ot [Ii]mplement).*", re.MULTILINE)
Tool = Callable[[str], bool]  # runs a command, and tells whether it succeeded


@contextmanager
def compiler() -> Iterator[Callable[..., Outcome]]:
    python = Path(os.environ["ONNXREP_SOPHGO_PYTHON"]).absolute()
    settings = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [python, Path(__file__).with_name("sophgo_worker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | settings | {"TRANSFORMERS_VERBOSITY": "error"},
        text=True,
    ) as worker:
        yield partial(_build, worker)


def _build(worker: subprocess.Popen[str], model: onnx.ModelProto, chip: str, insists: bool) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def tool(command: str) -> bool:
            print(json.dumps([name, *command.split()]), file=worker.stdin, flush=True)
            return not int(worker.stdout.readline())

        onnx.save(model, folder / "model.onnx")
        if not tool("model_transform --model_name net --model_def model.onnx --mlir net.mlir"):
            return Outcome(_complaint(folder))
        if error := _misreading(folder, tool):
            return Outcome(error)
        # Integer instructions take the same time whatever their scales, so any range stands for a calibration.
        tensors = re.findall(r'^#loc\d* = loc\("(.*)"\)', (folder / "net.mlir").read_text(), re.MULTILINE)
        (folder / "ranges").write_text("".join(f"{tensor} 4.0 -4.0 4.0\n" for tensor in tensors))
        flags = f"--quantize INT8 --calibration_table ranges --processor {chip}"
        is_built = tool(f"model_deploy --mlir net.mlir {flags} --model net.bmodel")
        return _outcome(folder) if is_built else Outcome(_complaint(folder))


def _misreading(folder: Path, tool: Tool) -> str:
    """It builds some operators as others without a word, so its float form is held against onnxruntime."""
    session, random = ort.InferenceSession(folder / "model.onnx"), np.random.default_rng(0)
    feed = {each.name: random.standard_normal(each.shape, np.float32) for each in session.get_inputs()}
    np.savez(folder / "in.npz", **feed)
    if not tool("model_runner --model net.mlir --input in.npz --output out.npz"):
        return f"its interpreter, which calibrates, fails: {_complaint(folder)}"
    for expected, actual in zip(session.run(None, feed), np.load(folder / "out.npz").values(), strict=True):
        error = np.abs(expected.ravel() - actual.ravel()).max() if expected.size == actual.size else np.inf
        if not error <= TOLERANCE * np.abs(expected).max():
            return "it reads the model as one that computes something else"
    return ""


def _outcome(folder: Path) -> Outcome:
    program = next(folder.glob("*_final.mlir")).read_text()
    on_cpu = re.findall(r'cpu_op_name = "(\w+)"', program)
    profile = "".join(path.read_text(errors="replace") for path in folder.glob("compiler_profile_*.txt"))
    if on_cpu or "TPU_DYNAMIC" in program:  # the profile would leave those parts out
        return Outcome("", on_cpu)
    nanoseconds = sum(map(float, re.findall(r"runtime: ([\d.]+)ms", profile))) * 1e6
    return Outcome("", [], round(nanoseconds), sum(map(int, re.findall(r"(?:S2L|L2S|S2S):(\d+)", profile))) // 1024)


def _complaint(folder: Path) -> str:
    found = _COMPLAINT.search((folder / "log.txt").read_text(errors="replace"))
    return " ".join(found[0].split())[-200:] if found else "it crashed"
