"""What 8 bits cost any model on a labelled folder: plain, after onnxrep, and after other tools.

The rows of NNCF and onnxsim need those packages, and those of RKNN need its toolkit, as `onnxrep rknn` does.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

import onnxrep
from onnxrep.evaluation.image_model import Candidate
from onnxrep.export.rknn.toolkit import BuildFailed, Toolkit
from onnxrep.fit.agreement import Baseline, in_onnxruntime
from onnxrep.graph import load
from onnxrep.runtime.calibration import calibration_samples
from onnxrep.runtime.pixels import Preprocessing

RKNN_SAMPLES, ADAROUND_SAMPLES = 100, 32
Outputs = list[dict[str, np.ndarray]]  # for each batch of the labelled images


class Row(NamedTuple):
    outputs: Outputs
    remark: str = ""


class Reader(CalibrationDataReader):
    def __init__(self, feeds: list[dict[str, np.ndarray]]) -> None:
        self._rest = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._rest, None)


class Bench:
    """Every row starts from the plain `fuse` of the model, at a batch of one."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.fused = options, {}
        self.setup = {key: getattr(options, key) for key in ("mean", "std", "swap_rb", "pixel_range")}
        self.plain = onnxrep.fuse(options.model, opset=options.opset, verify=False).model
        self.model = load(self.plain)
        stated = Preprocessing.asked(onnxrep.Options(**self.setup))
        self.samples = np.array(calibration_samples(options.calibrate, self.model, stated, options.crop))
        self.input = self.model.graph.inputs[0].name
        self.feeds = [{self.input: sample[None]} for sample in self.samples]
        self.batches: list[np.ndarray] = []
        run = in_onnxruntime(self.model)
        self.in_float = self.score(lambda batch: self.batches.append(batch) or run(batch))

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.model, [batch[0] for batch in self.batches])

    def score(self, run: Callable[[np.ndarray], dict[str, np.ndarray]]) -> float:
        candidate = Candidate("model", self.plain, run)
        (result,) = onnxrep.evaluate(candidate, self.options.data, crop=self.options.crop, **self.setup)
        return 100 * result.metrics["top1" if result.task == "classification" else "ap50"]

    def prepared(self, flag: str, target: str | None = None) -> tuple[onnx.ModelProto, onnxrep.Report, str]:
        if (flag, target) not in self.fused:
            started = time.perf_counter(), time.process_time()
            model, report = onnxrep.fuse(self.plain, calibrate=self.samples, target=target, **{flag: True})
            self.fused[flag, target] = model, report, _since(*started)
            if self.options.keep:
                onnx.save(model, self.options.keep / f"{self.options.model.stem}.{flag}.{target or 'any'}.onnx")
        return self.fused[flag, target]

    def run(self, model: onnx.ModelProto, remark: str = "") -> Row:
        return Row(list(map(in_onnxruntime(load(model)), self.batches)), remark)

    def quantized(self, model: onnx.ModelProto) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, source := Path(folder, "float.onnx"))
            result = Path(folder, "int8.onnx")
            quantize_static(source, result, Reader(self.feeds), per_channel=True, activation_type=QuantType.QUInt8)
            return onnx.load(result)

    def by_onnxruntime(self, flag: str) -> Row:
        model, report, took = self.prepared(flag)
        return self.run(self.quantized(model), f"{took}; it predicted {100 * report.int8.after:.1f}")

    def by_nncf(self) -> Row:
        import nncf

        started = time.perf_counter(), time.process_time()
        model = nncf.quantize(self.plain, nncf.Dataset(self.feeds), subset_size=len(self.feeds))
        remark = _since(*started)
        return self.run(model, remark)

    def by_onnxsim(self, adaround: bool) -> Row:
        from onnxsim import cross_layer_equalize
        from onnxsim.full_qdq import quantize_full_qdq
        from onnxsim.quark_weight_rounding import adaround_int8

        equalized = cross_layer_equalize(self.plain)
        if not adaround:
            return self.run(self.quantized(equalized))
        model = quantize_full_qdq(equalized, self.feeds)  # its AdaRound finds no layer in another quantizer's model
        started = time.perf_counter(), time.process_time()
        model, layers = adaround_int8(equalized, model, self.feeds[:ADAROUND_SAMPLES], self.options.adaround_steps)
        remark = f"{_since(*started)} for {len(layers)} layers"
        return self.run(model, remark)

    def by_rknn(self, fitted: bool, wide: bool = False) -> Row:
        chip, names = self.options.chip, [output.name for output in self.plain.graph.output]
        model, report, remark = self.prepared("int8", chip) if fitted else (*onnxrep.fuse(self.plain, target=chip), "")
        tensors = report.int8.wide_tensors if wide else []
        if wide:
            remark = f"{len(tensors)} wide tensors, {report.int8.wide_share:.1%} of the arithmetic"
        elif fitted:
            remark += f"; it predicted {100 * report.int8.after:.1f}"
        with Toolkit() as toolkit:
            calibration = ([sample[None]] for sample in self.samples[:RKNN_SAMPLES])
            built = toolkit.build(model, chip, calibration, ([batch] for batch in self.batches), tensors)
        cost = f"{built.table.cycles // 1000} kilocycles, {built.table.kilobytes} kB"
        return Row([dict(zip(names, each)) for each in built.outputs], f"{cost}; {remark}".strip("; "))


ROWS: dict[str, Callable[[Bench], Row]] = {
    "plain": lambda bench: bench.run(bench.quantized(bench.plain)),
    "friendly": lambda bench: bench.by_onnxruntime("int8_friendly"),
    "int8": lambda bench: bench.by_onnxruntime("int8"),
    "int8-float": lambda bench: bench.run(bench.prepared("int8")[0]),
    "nncf": Bench.by_nncf,
    "onnxsim": lambda bench: bench.by_onnxsim(adaround=False),
    "adaround": lambda bench: bench.by_onnxsim(adaround=True),
    "rknn-plain": lambda bench: bench.by_rknn(fitted=False),
    "rknn-int8": lambda bench: bench.by_rknn(fitted=True),
    "rknn-wide": lambda bench: bench.by_rknn(fitted=True, wide=True),
}


def _since(wall: float, cpu: float) -> str:
    return f"{time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU"


def _replayed(outputs: Outputs) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    rest = iter(outputs)
    return lambda batch: next(rest)


def lines(bench: Bench) -> Iterator[str]:
    yield f"{'row':12}{'score':>6}{'lost':>6}{'agreement':>11}"
    yield f"{'float':12}{bench.in_float:6.1f}"
    for name in bench.options.rows:
        try:
            row = ROWS[name](bench)
        except (ImportError, BuildFailed) as error:
            yield f"{name:12}{error}"
            continue
        score, agreement = bench.score(_replayed(row.outputs)), bench.baseline.agreement(_replayed(row.outputs))
        yield f"{name:12}{score:6.1f}{bench.in_float - score:6.1f}{agreement.figure:>11}  {row.remark}"


def main() -> None:
    numbers: dict[str, Any] = {"type": lambda text: [float(each) for each in text.split(",")]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="with a fixed input size and a batch of one")
    parser.add_argument("--calibrate", required=True, metavar="DIR|FILE.npz", help="unlabelled samples")
    parser.add_argument("--data", required=True, help="labelled images, as for `onnxrep eval`")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--mean", **numbers)
    parser.add_argument("--std", **numbers)
    parser.add_argument("--swap-rb", action="store_true")
    parser.add_argument("--pixel-range", type=int)
    parser.add_argument("--crop", type=float)
    parser.add_argument("--chip", default="rk3588")
    parser.add_argument("--opset", type=int, default=17, help="scales for each channel need 13")
    parser.add_argument("--adaround-steps", type=int, default=1000)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write onnxrep's results there")
    logging.disable(logging.WARNING)  # the quantizers' advice
    for line in lines(Bench(parser.parse_args())):
        print(line, flush=True)


if __name__ == "__main__":
    main()
