"""Export a model with `onnxrep caffe`, and compare its files with the ONNX source in OpenCV and in Caffe 1.0.

    micromamba create -y -p ./caffe-env -c conda-forge caffe
    for name in core imgproc imgcodecs; do ln -s libopencv_$name.so caffe-env/lib/libopencv_$name.so.4.2; done
    python scripts/check_caffe.py caffe-env/bin/python best.onnx --cut-head

Flags after the model go to `onnxrep caffe`; leave out those that change what it computes. The comparison uses nothing
of onnxrep's, and exits with 1 if an output differs by over 1e-4 of its largest magnitude.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime as ort

TOLERANCE = 1e-4
Arrays = dict[str, np.ndarray]


def in_onnxruntime(source: Path, feed: Arrays, outputs: list[str]) -> Arrays:
    model = onnx.load(source)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    return dict(zip(outputs, ort.InferenceSession(model.SerializeToString(), options).run(outputs, feed)))


def in_opencv(folder: Path, feed: Arrays, tops: dict[str, str]) -> Arrays:
    net = cv2.dnn.readNetFromCaffe(str(folder / "net.prototxt"), str(folder / "net.caffemodel"))
    for name, values in feed.items():
        net.setInput(values, name)
    names = net.getUnconnectedOutLayersNames()
    return {tops[name]: values for name, values in zip(names, net.forward(names))}


def in_caffe(python: str, folder: Path, feed: Arrays) -> Arrays:
    np.savez(folder / "feed.npz", **feed)
    files = (folder / name for name in ("net.prototxt", "net.caffemodel", "feed.npz", "outputs.npz"))
    subprocess.run([python, Path(__file__).with_name("run_caffe.py"), *files], check=True)
    return dict(np.load(folder / "outputs.npz"))


def largest_error(expected: Arrays, actual: Arrays) -> float:
    if expected.keys() != actual.keys():
        sys.exit(f"the network's outputs are {sorted(actual)}, not {sorted(expected)}")
    return np.max([np.abs(actual[name].reshape(a.shape) - a).max() / np.abs(a).max() for name, a in expected.items()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter that has Caffe")
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        export = [sys.executable, "-m", "onnxrep", "caffe", args.model, folder, "--name", "net", "-q", *args.flags]
        if status := subprocess.run(export).returncode:
            return status
        table = json.loads((folder / "net.names.json").read_text())
        shapes, rng = {row["top"]: row["shape"] for row in table["layers"]}, np.random.default_rng(1)
        feed = {blob: rng.random(shapes[blob], np.float32) for blob in table["inputs"].values()}
        source_feed = {name: feed[blob] for name, blob in table["inputs"].items()}
        source_feed |= {name: source_feed[name][:, ::-1].copy() for name in table["swapped_inputs"]}
        found = in_onnxruntime(args.model, source_feed, list(table["outputs"]))
        expected = {blob: found[name] for name, blob in table["outputs"].items()}
        tops = {row["layer"]: row["top"] for row in table["layers"]}
        opencv = largest_error(expected, in_opencv(folder, feed, tops))
        caffe = largest_error(expected, in_caffe(args.python, folder, feed))
    print(f"{args.model.stem}: {len(tops)} layers, {len(expected)} outputs; OpenCV {opencv:.1e}, Caffe 1.0 {caffe:.1e}")
    return 0 if opencv <= TOLERANCE and caffe <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
