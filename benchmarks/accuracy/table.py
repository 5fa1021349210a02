"""What SiLU to ReLU costs in accuracy, beside the plain swap, as Markdown.

FOLDER is what classifiers.py wrote. The images and the converted models are left there too.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from int8_rows import accuracy

import onnxrep
from onnxrep.graph.session import open_session

SAMPLE = Path(__file__).resolve().parents[2] / "samples" / "yolov5_repvgg"
sys.path.insert(0, str(SAMPLE))  # a folder of scripts, not an installed package

HEADER = ("Model", "Method", "Swapped", "Drift", "Seconds", "Result")
EFFICIENTNET_DRIFT = 0.085
Rows = Iterator[tuple[str, ...]]


def relu_rows(
    source: Path,
    result: Path,
    data: Path,
    budget: float,
    score: Callable[[Path], str],
    limit: float = inf,
    **flags: Any,
) -> Rows:
    """The last conversion stays in `result`."""
    methods = {
        "plain swap": {"max_drift": inf},
        "least squares": {"max_drift": limit, "calibrate": data, "budget": 0},
        f"`--budget {budget:g}`": {"max_drift": limit, "calibrate": data, "budget": budget},
    }
    onnxrep.fuse_file(source, result, **flags)
    yield "original", "", "", "", score(result)
    for method, options in methods.items():
        started = time.perf_counter()
        drift = onnxrep.fuse_file(source, result, relu=True, **options, **flags).drift
        seconds = time.perf_counter() - started
        # That of a plain swap is on noise, and so says little beside the others.
        figure = f"{drift.drift:.3f}" if "calibrate" in options else ""
        yield method, f"{drift.swapped} of {drift.activations}", figure, f"{seconds:.0f}", score(result)


def detector(folder: Path, budget: float) -> Rows:
    from scenes import Scenes, write_coco

    write_coco(Scenes("train", 128, seed=1), 2000, fitted := folder / "fitted_scenes")
    write_coco(Scenes("test", 128), 1000, unseen := folder / "test_scenes")

    def score(model: Path) -> str:
        metrics = onnxrep.evaluate(model, unseen)[0].metrics
        return f"AP50 {100 * metrics['ap50']:.1f}, AP {100 * metrics['ap']:.1f}"

    return relu_rows(SAMPLE / "detector.onnx", folder / "detector_relu.onnx", fitted, budget, score)


def classifier(folder: Path, budget: float) -> Rows:
    test = dict(np.load(folder / "test.npz"))

    def score(model: Path) -> str:
        return f"accuracy {100 * accuracy(onnx.load(model), **test):.2f}"

    return relu_rows(folder / "silu.onnx", folder / "silu_relu.onnx", folder / "calibration.npz", budget, score)


def efficientnet(folder: Path, budget: float) -> Rows:
    import timm
    import torch
    from photographs import FITTED, SIDE, UNSEEN, crops
    from training_graph import write_training_graph

    network, source = timm.create_model("efficientnet_b0.ra_in1k", pretrained=True), folder / "efficientnet_b0.onnx"
    write_training_graph(network, torch.zeros(1, 3, SIDE, SIDE), source, ["logits"], [])
    flags = {name: [255 * share for share in network.pretrained_cfg[name]] for name in ("mean", "std")}
    (fitted := folder / "fitted_crops").mkdir(exist_ok=True)
    for index, crop in enumerate(crops(FITTED, 600, seed=0)):
        crop.save(fitted / f"{index:03d}.png")
    unseen = [np.asarray(crop).transpose(2, 0, 1)[None] for crop in crops(UNSEEN, 1200, seed=1)]

    def classes(model: onnx.ModelProto) -> np.ndarray:
        session = open_session(model.SerializeToString(), "all")
        return np.array([session.run(None, {"images": pixels.astype(np.float32)})[0].argmax() for pixels in unseen])

    expected = classes(onnxrep.fuse(source, **flags).model)

    def score(model: Path) -> str:
        return f"agreement {100 * np.mean(classes(onnx.load(model)) == expected):.1f}"

    return relu_rows(source, folder / "efficientnet_b0_relu.onnx", fitted, budget, score, EFFICIENTNET_DRIFT, **flags)


MODELS = {each.__name__: each for each in (detector, classifier, efficientnet)}
NEEDS = {"classifier": "silu.onnx"}


def show(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--budget", type=float, default=10, metavar="MINUTES", help="for each conversion to ReLU")
    options = parser.parse_args()
    for path in (options.folder / NEEDS[name] for name in options.only if name in NEEDS):
        if not path.is_file():
            parser.error(f"there is no {path}; classifiers.py writes it")
    options.folder.mkdir(parents=True, exist_ok=True)
    show(HEADER)
    show(["---"] * len(HEADER))
    try:
        for name in options.only:
            for row in MODELS[name](options.folder, options.budget):
                show((name, *row))
    except (onnxrep.OnnxrepError, FileNotFoundError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
