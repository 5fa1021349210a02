"""Top-1 accuracy of the Fashion-MNIST classifiers: the RepVGG in 8 bits, and the SiLU one with ReLU.

FOLDER is what classifiers.py wrote.
"""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from bench import Stopwatch, quantized

import onnxrep
from onnxrep.cli.show import show_table
from onnxrep.graph.session import open_session

BATCH = 100
QUANTIZER_IMAGES = 500
Rows = Iterator[list[str]]


def _feeds(images: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    return ({"images": images[start : start + BATCH]} for start in range(0, len(images), BATCH))


def accuracy(model: onnx.ModelProto, images: np.ndarray, labels: np.ndarray) -> str:
    session = open_session(model.SerializeToString(), "all")  # which runs the integer kernels
    logits = np.concatenate([session.run(None, feed)[0] for feed in _feeds(images)])
    return f"{(logits.argmax(1) == labels).mean():.2%}"


def int8_rows(source: Path, images: np.ndarray, test: dict[str, np.ndarray]) -> Rows:
    methods: dict[str, dict[str, Any]] = {
        "plain merge": {},
        "equalization alone": {"int8_friendly": True, "calibrate": images, "skip": "split-centre-taps"},
        "splitting alone": {"int8_friendly": True, "skip": "equalize-channels"},
        "--int8-friendly": {"int8_friendly": True},
        "--int8-friendly --calibrate": {"int8_friendly": True, "calibrate": images},
        "--int8 --calibrate": {"int8": True, "calibrate": images},
    }
    yield ["method", "time", "nodes", "float", "per tensor", "per channel"]
    for method, options in methods.items():
        watch, (model, report) = Stopwatch(), onnxrep.fuse(source, **options)
        cells = [method, str(watch), str(report.after.nodes)]
        forms = model, *(quantized(model, _feeds(images[:QUANTIZER_IMAGES]), each) for each in (False, True))
        yield cells + [accuracy(form, **test) for form in forms]


def relu_rows(source: Path, images: np.ndarray, test: dict[str, np.ndarray]) -> Rows:
    methods: dict[str, dict[str, Any]] = {
        "original": {},
        "plain swap": {"relu": True, "max_drift": np.inf},
        "--relu --calibrate": {"relu": True, "calibrate": images},
    }
    yield ["method", "time", "swapped", "float"]
    for method, options in methods.items():
        watch, (model, report) = Stopwatch(), onnxrep.fuse(source, **options)
        yield [method, str(watch), str(report.drift.swapped if report.drift else 0), accuracy(model, **test)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    tables = {folder / "repvgg.onnx": int8_rows, folder / "silu.onnx": relu_rows}
    if not any(source.is_file() for source in tables):
        parser.error(f"there is no classifier in {folder}; classifiers.py writes them")
    images, test = np.load(folder / "calibration.npz")["images"], dict(np.load(folder / "test.npz"))
    logging.disable(logging.WARNING)  # the quantizer's advice
    for source in filter(Path.is_file, tables):
        header, *rows = tables[source](source, images, test)
        show_table(header, rows, left=2)


if __name__ == "__main__":
    main()
