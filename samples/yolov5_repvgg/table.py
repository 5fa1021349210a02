"""Take the detector through each step of deployment, and print what each costs and scores, as Markdown."""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnx

import onnxrep
from onnxrep.evaluation import Candidate
from onnxrep.export.caffe import CaffeRunner
from onnxrep.graph.session import open_session
from onnxrep.measure.bench import time_interleaved

FOLDER = Path(__file__).parent
HEADER = ("Step", "Layers", "Parameters", "Multiply-accumulates", "Latency, ms", "Speed-up", "AP50", "AP")


class Step(NamedTuple):
    candidate: Candidate
    counts: tuple[int, int, int]  # layers, parameters and multiply-accumulates
    run: Callable[[np.ndarray], object]


def onnx_step(name: str, model: onnx.ModelProto) -> Step:
    costs = onnxrep.inspect(model)[0].costs
    session = open_session(model.SerializeToString(), "all", threads=1)
    counts = costs.layers, costs.parameters, costs.macs
    return Step(Candidate(name, model), counts, lambda images: session.run(None, {"images": images}))


def caffe_step(name: str, source: onnx.ModelProto, lowered: onnx.ModelProto) -> Step:
    """Counted and run from the written files. The lowered model only tells `evaluate` about the input and the head."""
    with tempfile.TemporaryDirectory() as folder:
        written = onnxrep.export_caffe(source, folder, cut_head=True)
        runner, counts = CaffeRunner(written.prototxt), caffe_counts(written.prototxt, written.caffemodel)
    return Step(Candidate(name, lowered, runner), counts, runner)


def caffe_counts(prototxt: Path, caffemodel: Path) -> tuple[int, int, int]:
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(caffemodel))
    shapes = {
        row["layer"]: row["shape"] for row in json.loads(prototxt.with_suffix(".names.json").read_text())["layers"]
    }
    layers = [net.getLayer(name) for name in net.getLayerNames()]
    macs = 0
    for layer in layers:
        if layer.type in ("Convolution", "Deconvolution"):
            # A deconvolution applies its kernel once for each input pixel. These have a stride of their kernel's size.
            stride_area = prod(layer.blobs[0].shape[2:]) if layer.type == "Deconvolution" else 1
            macs += layer.blobs[0].size * prod(shapes[layer.name][2:]) // stride_area
    return len(layers), sum(blob.size for layer in layers for blob in layer.blobs), macs


def deploy(path: Path, relu: Path | None) -> list[Step]:
    source = onnx.load(path)
    lowered = onnxrep.fuse(source, cut_head=True, target="nnie").model
    steps = [
        onnx_step("Training graph", source),
        onnx_step("Fused", onnxrep.fuse(source).model),
        onnx_step("Fused, head cut", onnxrep.fuse(source, cut_head=True).model),
        onnx_step("Lowered for NNIE", lowered),
        caffe_step("Caffe, in OpenCV", source, lowered),
    ]
    if relu:
        steps.append(onnx_step("ReLU, lowered (not exact)", onnxrep.fuse(relu, cut_head=True, target="nnie").model))
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=FOLDER / "scenes", help="labelled scenes")
    parser.add_argument("--model", type=Path, default=FOLDER / "detector.onnx", help="what train.py wrote")
    parser.add_argument("--relu", type=Path, metavar="FILE", help="the model after `onnxrep fuse --relu --calibrate`")
    options = parser.parse_args()

    cv2.setNumThreads(1)
    try:
        shape = onnxrep.inspect(options.model)[0].input_shapes["images"]
        steps = deploy(options.model, options.relu)
        scores = onnxrep.evaluate([step.candidate for step in steps], options.data)
    except onnxrep.OnnxrepError as error:
        parser.error(str(error))
    images = np.random.default_rng(0).random(shape, np.float32)
    latencies = time_interleaved([partial(step.run, images) for step in steps])

    print(f"| {' | '.join(HEADER)} |\n|---|{'--:|' * (len(HEADER) - 1)}")
    for step, latency, score in zip(steps, latencies, scores):
        cells = [step.candidate.name, *(f"{count:,}" for count in step.counts), f"{latency.median_ms:.2f}"]
        cells.append("" if step.candidate.run else f"{latency.speed_up:.2f}")  # only within one runtime
        cells += [f"{score.metrics[key]:.3f}" for key in ("ap50", "ap")]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
