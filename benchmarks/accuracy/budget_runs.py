"""One search of budget.py, timed and scored where its result would run."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from math import gcd
from pathlib import Path
from time import perf_counter, process_time
from zlib import crc32

import numpy as np
import onnx
from chip_rows import SOPHGO, in_interpreter, in_simulator

import onnxrep
from onnxrep.budget.answers import Subject
from onnxrep.budget.frames import Sides
from onnxrep.budget.judges import judge_for
from onnxrep.budget.workshop import Workshop
from onnxrep.evaluation.image_model import Candidate
from onnxrep.export.quantize import in_single
from onnxrep.graph import load, snapshot
from onnxrep.options import Options
from onnxrep.runtime.engines import ENGINES
from onnxrep.runtime.timing import time_interleaved
from onnxrep.targets.estimate import estimated_milliseconds
from onnxrep.targets.read import load_target

sys.path.append(str(Path(__file__).parents[1] / "chips"))
from compilers import Compilers  # noqa: E402

ROWS = {"float": "onnxruntime", "int8": "onnxruntime", "rk3588": "rk3588", SOPHGO: SOPHGO}
FEEDING = ("stretch", "crop", "resample")
AS_FAST = 0.98
Outputs = list[dict[str, np.ndarray]]


class Entry:
    def __init__(self, name: str, listed: dict, folder: Path) -> None:
        self.name, self.options = name, dict(listed)
        self.path, self.calibrate, self.data = (
            folder / self.options.pop(key) for key in ("model", "calibrate", "data")
        )
        self.group, self.rows = self.options.pop("group", "models"), self.options.pop("rows", ["float"])
        self.feeding = {key: self.options.pop(key) for key in FEEDING if key in self.options}
        self.asked = {"calibrate": self.calibrate, **self.options, **self.feeding}
        self._scores: dict[Sides | None, float] = {}
        self.metrics: list[dict] = []  # of each model that was scored, the export first

    def plain(self, sides: Sides | None = None, target: str | None = None) -> onnx.ModelProto:
        """Without a size or a target, the export with nothing done but its head cut."""
        steps = {"input_shapes": {"": [1, 3, *sides]}} if sides else {} if target else {"only": ["remove-no-ops"]}
        return onnxrep.fuse(self.path, verify=False, target=target, **steps, **self.options).model

    def score(self, model: onnx.ModelProto | Candidate) -> float:
        (found,) = onnxrep.evaluate(model, self.data, **self.feeding)
        self.metrics.append(found.metrics)
        return 100 * found.metrics.get("ap50", found.metrics.get("top1"))

    def score_at(self, sides: Sides | None) -> float:
        if sides not in self._scores:
            self._scores[sides] = self.score(self.plain(sides))
        return self._scores[sides]

    @cached_property
    def workshop(self) -> Workshop:
        return Workshop(self.path, Options(target="onnxruntime", max_loss=1, data=self.data, **self.asked), None, None)

    @cached_property
    def judge(self):
        shop = self.workshop
        return judge_for(shop.original.subject, shop.frames, shop.split, shop.options)[0]

    def loss_of(
        self, model: onnx.ModelProto, sides: Sides, run_all: Callable[[list[np.ndarray]], Outputs]
    ) -> tuple[float, float]:
        """As `eval` has it, and its standard error."""
        kind = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
        batches = [sample[None].astype(kind) for sample in self.judge.frames.at(sides)]
        outputs = {_key(batch): each for batch, each in zip(batches, run_all(batches))}

        def replayed(batch: np.ndarray) -> dict[str, np.ndarray]:
            return outputs[_key(batch)]

        subject = Subject(load(model), lambda feed: replayed(*feed.values()), sides)
        error = self.judge.of_size(self.judge.answers(subject))[1:].std()
        return self.score_at(None) - self.score(Candidate("result", model, replayed)), error


def _key(batch: np.ndarray) -> int:
    """The same in either type, as `quantize` takes a model out of fp16."""
    return crc32(np.ascontiguousarray(batch, np.float16))


def _in_onnxruntime(model: onnx.ModelProto, batches: list[np.ndarray]) -> Outputs:
    engine, name = ENGINES["onnxruntime"](snapshot(load(model))), model.graph.input[0].name
    return [{key: values.copy() for key, values in engine({name: batch}).items()} for batch in batches]


def _speeds(models: Sequence[onnx.ModelProto]) -> list[float]:
    """Over that of the first, on one thread."""
    calls = []
    for model in map(load, models):
        image = model.graph.inputs[0]
        feed = {image.name: np.random.default_rng(0).random(image.shape, np.float32)}
        calls.append(partial(ENGINES["onnxruntime"](snapshot(model), 1), feed))
    return [each.speed_up for each in time_interleaved(calls, 40, clock=process_time)]


def _on_chip(model: onnx.ModelProto, chip: str) -> float:
    """The milliseconds of a plain INT8 build: by Sophgo's compiler, or by the estimate from Rockchip's boards."""
    if chip != SOPHGO:
        return estimated_milliseconds(load(model), load_target(chip))
    with Compilers() as compilers:
        return compilers.build(snapshot(in_single(load(model))).to_proto(), chip).cycles / 1e6


def one_run(entry: Entry, row: str, max_loss: float, seed: int, folder: Path) -> dict:
    target, make = ROWS[row], onnxrep.fuse if row == "float" else onnxrep.quantize
    run = {"name": entry.name, "group": entry.group, "row": row, "max_loss": max_loss, "seed": seed}
    folder.mkdir(exist_ok=True)
    output, started = [] if row == "float" else [folder / "net.onnx"], perf_counter()
    try:
        result = make(entry.path, *output, target=target, max_loss=max_loss, seed=seed, **entry.asked)
        trade = result.report.trade
    except onnxrep.TooMuchDrift as refusal:
        result, trade = None, refusal.report.trade
    chosen, sides = trade.chosen, tuple(trade.chosen.size)
    run |= {"seconds": perf_counter() - started, "trade": asdict(trade), "estimate": [chosen.loss, chosen.error]}
    run["chosen"] = chosen.changes if result else "refused"
    export = entry.plain(target=None if target in ENGINES else target)

    def speed_of(model: onnx.ModelProto) -> float:
        return _speeds([export, model])[1] if target in ENGINES else _on_chip(export, target) / _on_chip(model, target)

    if result:
        times: list[float] = []

        def run_all(batches: list[np.ndarray]) -> Outputs:
            if row == SOPHGO:
                outputs, milliseconds = in_interpreter(result, folder, (), batches)
                times.append(milliseconds)
                return outputs
            if row in ("float", "int8"):
                return _in_onnxruntime(result.model, batches)
            return in_simulator(result.model, target, batches).outputs

        loss, run["error"] = entry.loss_of(result.model, sides, run_all)
        speed = _on_chip(export, target) / times[0] if times else speed_of(result.model)
        run["result"] = {"speed": speed, "loss": loss}
        run["metrics"] = {"export": entry.metrics[0], "result": entry.metrics[-1]}
    if not seed:
        sizes = [each for each in trade.tried if "," not in each.changes]
        allowed = max((each for each in sizes if each.loss + each.error <= max_loss), key=lambda each: each.speed_up)

        def resized(sides: Sides) -> dict:
            speed = speed_of(entry.plain(sides, None if target in ENGINES else target))
            return {"size": sides, "speed": speed, "loss": entry.score_at(None) - entry.score_at(sides)}

        point = run["resized"] = resized(tuple(allowed.size))
        step = gcd(*(side for each in sizes for side in each.size))
        while row == "float" and point["speed"] < AS_FAST * run["result"]["speed"]:
            point = run["as_fast"] = resized(entry.workshop.frames.next_smaller(point["size"], step))
    return run
