"""Top-1 accuracy of the RepVGG classifier under onnxruntime's static quantizer, with and without each remedy.

FOLDER is what classifiers.py wrote.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

import onnxrep
from onnxrep.cli.show import show_table
from onnxrep.graph.session import open_session

BATCH = 100
QUANTIZER_IMAGES = 500


class Row(NamedTuple):
    """Accuracies are shares of the test split."""

    method: str
    nodes: int
    seconds: float  # that `fuse` took
    in_float: float
    per_tensor: float
    per_channel: float


class _Batches(CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._feeds = _feeds(images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def _feeds(images: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    return ({"images": images[start : start + BATCH]} for start in range(0, len(images), BATCH))


def quantized(model: onnx.ModelProto, images: np.ndarray, per_channel: bool) -> onnx.ModelProto:
    """Symmetric int8 weights, and uint8 activations between their extremes on the images."""
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)  # its advice to optimize first, which `fuse` has done
        try:
            quantize_static(source, result, _Batches(images), per_channel=per_channel, activation_type=QuantType.QUInt8)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(result)


def accuracy(model: onnx.ModelProto, images: np.ndarray, labels: np.ndarray) -> float:
    session = open_session(model.SerializeToString(), "all")  # which runs the integer kernels
    logits = np.concatenate([session.run(None, feed)[0] for feed in _feeds(images)])
    return float((logits.argmax(1) == labels).mean())


def int8_rows(folder: Path) -> list[Row]:
    images, test = np.load(folder / "calibration.npz")["images"], dict(np.load(folder / "test.npz"))
    options: dict[str, dict] = {
        "plain merge": {},
        "equalization alone": {"int8_friendly": True, "calibrate": images, "skip": "split-centre-taps"},
        "splitting alone": {"int8_friendly": True, "skip": "equalize-channels"},
        "--int8-friendly": {"int8_friendly": True},
        "--int8-friendly --calibrate": {"int8_friendly": True, "calibrate": images},
        "--int8 --calibrate": {"int8": True, "calibrate": images},
    }
    rows = []
    for method in options:
        started = time.perf_counter()
        model, report = onnxrep.fuse(folder / "repvgg.onnx", **options[method])
        seconds = time.perf_counter() - started
        forms = model, *(quantized(model, images[:QUANTIZER_IMAGES], per_channel) for per_channel in (False, True))
        rows.append(Row(method, report.after.nodes, seconds, *(accuracy(form, **test) for form in forms)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    for name in ("repvgg.onnx", "calibration.npz", "test.npz"):
        if not (folder / name).is_file():
            parser.error(f"there is no {folder / name}; classifiers.py writes it")
    cells = [
        [row.method, str(row.nodes), f"{row.seconds:.1f}", *(f"{share:.2%}" for share in row[3:])]
        for row in int8_rows(folder)
    ]
    show_table(("method", "nodes", "seconds", "float", "per tensor", "per channel"), cells)


if __name__ == "__main__":
    main()
