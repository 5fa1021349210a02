"""From an ONNX model to the file that a Rockchip NPU runs."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxrep.check.watch import is_discontinuous
from onnxrep.errors import Mismatch, OnnxrepError
from onnxrep.export.chips import chip_of, fixed_shapes
from onnxrep.export.rknn import files
from onnxrep.export.rknn.feeding import Pixels, pixels_of, with_planar_input, without_preprocessing
from onnxrep.export.rknn.samples import Shares, share_samples
from onnxrep.export.rknn.table import Table
from onnxrep.export.rknn.toolkit import WITHOUT_FLOATS, Built, Feed, Toolkit
from onnxrep.export.rknn.trial import HeldOut, OneInput, for_compiler
from onnxrep.fit.agreement import Agreement
from onnxrep.graph import Model, ModelSource, load
from onnxrep.graph.load import infer_at
from onnxrep.graph.read import closing_models
from onnxrep.heads import Head, c_header
from onnxrep.option_kinds import require_kinds
from onnxrep.options import Options, StrPath
from onnxrep.report import Report
from onnxrep.stages.pipeline import Outcome, run_pipeline
from onnxrep.stages.preprocess import input_note
from onnxrep.targets.read import BUILT_IN

CHIPS = r"(rk|rv)\d{4}[a-z]?"
MOST_FP16_ERROR = 0.1  # of the outputs' spread; rounding gives far less, and an overflow or a wrong layer more
RUINED = 0.25  # a loss of agreement
# Samples are prepared here, for a fit and the compiler alike.
PREPARING: dict[str, Any] = {"crop": None, "resample": None, "stretch": False}
FITTING: dict[str, Any] = dict.fromkeys(("relu", "int8", "int8_friendly"), False)
FITTING |= dict.fromkeys(("calibrate", "max_drift", "budget", "steps", "seed"))


@dataclass
class RknnExport:
    files: list[Path]  # the model, and the header of its detection head if it has one
    chip: str
    precision: str  # int8 or fp16
    pixels: Pixels | None  # what the board feeds; None if that is the numbers that the ONNX model takes
    outputs: dict[str, list[int | None]]  # the shape of each, in the runtime's order
    table: Table
    calibrated_on: int
    wide_tensors: list[str]  # whose layers work in 16 bits
    agreement: Agreement | None  # of the simulator with the float model; None without the check
    report: Report  # of the rewrite to the lowered model


def export_rknn(
    model: ModelSource,
    output: StrPath,
    *,
    bgr: bool = False,
    calibrate: StrPath | np.ndarray | None = None,
    **options: Any,
) -> RknnExport:
    """Fuse and lower a model, build it with rknn-toolkit2, and try it in that toolkit's simulator.

    The other options are those of `fuse`, and `target` is needed. Nothing is written if an error is raised.
    """
    require_kinds(bgr=bgr, trained_on_bgr=options.get("trained_on_bgr"), calibrate=calibrate)
    bgr = options.pop("trained_on_bgr", False) or bgr
    asked, fits = _options(options, calibrate)
    chip = _chip(asked)
    files.require_model_path(output)
    with Toolkit() as toolkit, closing_models():  # the toolkit starts while the model is rewritten
        source = load(model, asked.input_shapes)
        asked = replace(asked, input_shapes=fixed_shapes(source, "rknn-toolkit2"))
        infer_at(source, asked.input_shapes)
        pixels, shares = pixels_of(source, asked, bgr), None
        if calibrate is not None:
            shares, pixels = share_samples(source, asked, pixels, fits)
        rewriting = replace(without_preprocessing(asked, pixels), **PREPARING)
        exact = replace(rewriting, **FITTING)
        if fits:
            toolkit.require_ready()  # before a long fit
            rewriting = replace(rewriting, calibrate=shares.fitting if shares else None)
        outcome = run_pipeline(source, rewriting if fits else exact)
        if head := Head.recorded(outcome.model):
            files.require_header_path(output)
        trial: HeldOut | OneInput | None = None
        if asked.verify:
            unfitted = run_pipeline(model, replace(exact, verify=False)).model if fits else outcome.model
            trial = HeldOut(unfitted, shares.held_out, pixels) if shares else OneInput(unfitted, asked, pixels)
        report = outcome.report
        wide = _wide_tensors(outcome) if asked.int8 else []
        built = _compile(toolkit, outcome, chip, pixels, shares, trial.feeds if trial else [], wide)
        agreement = trial.agreement(built.outputs) if trial else None
    _explain(report, outcome.model, pixels)
    if agreement:
        _judge(agreement, report, outcome.model, asked, fits)
    return RknnExport(
        files.write_files(output, built.content, c_header(head) if head else None, report.warnings),
        chip,
        "int8" if shares else "fp16",
        pixels,
        {end.name: list(end.shape or ()) for end in outcome.model.graph.outputs},
        built.table,
        len(shares.calibrating) if shares else 0,
        wide,
        agreement,
        report,
    )


def _options(options: dict[str, Any], calibrate: StrPath | np.ndarray | None) -> tuple[Options, bool]:
    """Also whether anything is fitted. `Options` takes samples only for a fit, and here the compiler wants them too."""
    fits = any(map(options.get, ("relu", "int8", "int8_friendly")))
    stand_in: dict[str, Any] = {"int8_friendly": True} if calibrate is not None and not fits else {}
    return Options(**options | stand_in, calibrate=calibrate), fits


def _chip(options: Options) -> str:
    if not (chip := options.target and chip_of(options.target, CHIPS)):
        known = ", ".join(name for name in BUILT_IN if re.fullmatch(CHIPS, name))
        raise OnnxrepError(f"--target must name a Rockchip chip ({known}), or a file that extends one")
    if chip in WITHOUT_FLOATS and options.calibrate is None:
        raise OnnxrepError(f"{chip} has no fp16; give --calibrate a folder of images, to build in INT8")
    return chip


def _wide_tensors(outcome: Outcome) -> list[str]:
    report, present = outcome.report, outcome.model.graph.tensors()
    named = report.int8.wide_tensors if report.int8 else []
    if lost := [repr(name) for name in named if name not in present]:
        report.warnings.append(f"these need 16 bits and get 8, as the lowering replaced them: {', '.join(lost)}")
    return [name for name in named if name in present]


def _compile(
    toolkit: Toolkit,
    outcome: Outcome,
    chip: str,
    pixels: Pixels | None,
    shares: Shares | None,
    trials: list[Feed],
    wide_tensors: list[str],
) -> Built:
    proto = outcome.result.to_proto()
    return toolkit.build(
        with_planar_input(proto) if pixels and pixels.channels_last else proto,
        chip,
        for_compiler(outcome.model, shares.calibrating, pixels) if shares else (),
        trials,
        wide_tensors,
        custom_string=files.MARK,
        **(pixels.config if pixels else {}),
    )


def _explain(report: Report, model: Model, pixels: Pixels | None) -> None:
    if not pixels:
        report.notes.append("The board feeds the numbers that the ONNX model takes, and not pixels.")
        return
    report.notes[:] = [note for note in report.notes if note != input_note(model)]  # the next one says how
    report.notes.append(f"The board feeds 8-bit {pixels.colours}, and the runtime makes it {pixels}.")


def _judge(agreement: Agreement, report: Report, model: Model, options: Options, fits: bool) -> None:
    """INT8 and --relu are meant to lose something. So may rounding before a choice, such as ArgMax or TopK."""
    if options.calibrate is None and not options.relu and not any(map(is_discontinuous, model.graph.nodes)):
        if not agreement.loss <= MOST_FP16_ERROR:
            advice = "--input-data gives it real inputs, and --no-verify writes it anyway"
            raise Mismatch(f"in the simulator, the fp16 model has {agreement}; {advice}", report)
    elif not agreement.loss <= RUINED:
        advice = "" if fits or options.calibrate is None else "; --int8 prepares it for 8 bits"
        report.warnings.append(f"the built model is far from the float one: it has {agreement}{advice}")
