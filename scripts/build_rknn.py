"""Build a model for the RK3588 with rknn-toolkit2, and compare its simulator's outputs with onnxruntime's.

    python3.11 -m venv rknn-env
    rknn-env/bin/pip install torch==2.13.0 'numpy<=1.26.4' onnx==1.18.0 'onnxruntime<1.24' protobuf==4.25.4 \\
        'setuptools<80' psutil ruamel.yaml scipy tqdm fast-histogram 'opencv-python-headless<4.12'
    rknn-env/bin/pip install --no-deps rknn-toolkit2==2.5.0
    onnxrep fuse best.onnx fused.onnx --cut-head
    rknn-env/bin/python scripts/build_rknn.py fused.onnx fused.rknn

The model takes one image of a fixed size, as RGB divided by 255. The build is in fp16, and exits with 1 if an output
differs by over 1e-2 of its largest magnitude.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
from rknn.api import RKNN

TOLERANCE = 1e-2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    session = ort.InferenceSession(str(args.model))
    (image,) = session.get_inputs()
    batch, channels, height, width = image.shape
    pixels = np.random.default_rng(0).integers(0, 256, (batch, height, width, channels), np.uint8)
    expected = session.run(None, {image.name: pixels.transpose(0, 3, 1, 2) / np.float32(255)})

    rknn = RKNN(verbose=False)
    rknn.config(mean_values=[[0] * channels], std_values=[[255] * channels], target_platform="rk3588")
    failed = (
        rknn.load_onnx(str(args.model))
        or rknn.build(do_quantization=False)
        or rknn.export_rknn(str(args.output))
        or rknn.init_runtime()
    )
    if failed:
        sys.exit("rknn-toolkit2 did not build the model")
    actual = rknn.inference([pixels], data_format="nhwc")
    rknn.release()
    error = np.max([np.abs(a - e).max() / np.abs(e).max() for a, e in zip(actual, expected, strict=True)])
    megabytes = args.output.stat().st_size / 1e6
    print(f"{args.model.stem}: built {megabytes:.1f} MB; {len(actual)} outputs, largest error {error:.1e}")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
