"""The rows of table.py for 8 bits in Rockchip's simulator and in Sophgo's interpreter."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from bench import Arrays, Bench, Row, Stopwatch

import onnxrep
from onnxrep.export.quantize import Quantized
from onnxrep.export.rknn.building import MOST_CALIBRATING
from onnxrep.export.rknn.scales import UNSOUND_RULES
from onnxrep.export.rknn.toolkit import Toolkit

SOPHGO = "bm1684x"


def in_simulator(
    model: onnx.ModelProto, chip: str, batches: list[np.ndarray], samples: Sequence[np.ndarray] = ()
) -> Row:
    """Without samples, the model has its scales."""
    calibration = ([sample[None]] for sample in samples[:MOST_CALIBRATING]) if len(samples) else ()
    config = {} if len(samples) else {"disable_rules": UNSOUND_RULES}
    with Toolkit() as toolkit:
        built = toolkit.build(model, chip, calibration, ([batch] for batch in batches), **config)
    names = [output.name for output in model.graph.output]
    cost = f"{built.table.cycles // 1000} kilocycles, {built.table.kilobytes} kB"
    return Row([dict(zip(names, each)) for each in built.outputs], cost)


def _in_simulator(bench: Bench, model: onnx.ModelProto, remark: str = "", has_scales: bool = False) -> Row:
    row = in_simulator(model, bench.options.chip, bench.batches, () if has_scales else bench.samples)
    return row._replace(remark=f"{row.remark}; {remark}".strip("; "))


def rknn_plain(bench: Bench) -> Row:
    return _in_simulator(bench, onnxrep.fuse(bench.plain, target=bench.options.chip).model)


def rknn_by_toolkit(bench: Bench) -> Row:
    """The toolkit's own quantizer, after `fuse --int8`."""
    prepared = bench.prepared(f"int8.{bench.options.chip}", int8=True, target=bench.options.chip)
    return _in_simulator(bench, prepared.model, prepared.took)


def rknn_int8(bench: Bench, **options: bool) -> Row:
    """With our scales, as `rknn --int8` builds it."""
    watch = Stopwatch()
    result = onnxrep.quantize(bench.plain, calibrate=bench.samples, target=bench.options.chip, **options)
    return _in_simulator(bench, result.model, f"{len(result.report.int8.wide_tensors)} wide tensors; {watch}", True)


def in_interpreter(
    result: Quantized, folder: Path, samples: Sequence[np.ndarray], batches: list[np.ndarray]
) -> tuple[list[Arrays], float]:
    """Built in the result's folder by the commands that `quantize` prints; with the compiler's milliseconds.

    Only with `--debug` does the compiler keep the weights.
    """
    python, folder = Path(os.environ["ONNXREP_SOPHGO_PYTHON"]).absolute(), folder.absolute()
    for index, sample in enumerate(samples[:MOST_CALIBRATING]):
        np.savez(folder / f"sample{index}.npz", **{result.model.graph.input[0].name: sample})
    (folder / "samples").write_text("".join(f"{path}\n" for path in folder.glob("sample*.npz")))
    np.save(folder / "inputs.npy", batches)
    script = "\n".join(result.script).replace("model_deploy", "model_deploy --debug")
    script += ' && python "$RUNNER" *_tpu.mlir ../inputs.npy ../outputs.npz'
    settings = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "SAMPLES": str(folder / "samples")}
    settings["RUNNER"] = str(Path(__file__).with_name("sophgo_runner.py").absolute())
    done = subprocess.run(["sh", "-c", script], cwd=folder, env=os.environ | settings, capture_output=True)
    if done.returncode:
        raise onnxrep.OnnxrepError(f"tpu-mlir failed: {done.stderr.decode(errors='replace')[-300:]}")
    outputs, names = np.load(folder / "outputs.npz").values(), [output.name for output in result.model.graph.output]
    profile = "".join(path.read_text(errors="replace") for path in folder.rglob("compiler_profile_*.txt"))
    return [dict(zip(names, each)) for each in zip(*outputs)], float(re.findall(r"runtime: ([\d.]+)ms", profile)[-1])


def sophgo_int8(bench: Bench) -> Row:
    with tempfile.TemporaryDirectory() as name:
        result = onnxrep.quantize(bench.plain, Path(name, "net.onnx"), calibrate=bench.samples, target=SOPHGO)
        outputs, milliseconds = in_interpreter(result, Path(name), bench.samples[:, None], bench.batches)
    return Row(outputs, f"{milliseconds:.3f} ms; {len(result.report.int8.wide_tensors)} wide tensors")


ROWS: dict[str, Callable[[Bench], Row]] = {
    "rknn-plain": rknn_plain,
    "rknn-toolkit": rknn_by_toolkit,
    "rknn-int8": lambda bench: rknn_int8(bench, mixed_precision=False),
    "rknn-wide": rknn_int8,
    "sophgo-int8": sophgo_int8,
}
