"""Sophgo's targets, and the commands that `fuse` prints for them. benchmarks/chips/ holds both against the compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net, fused, ops

TOOLS = ("model_transform", "run_calibration", "model_deploy")


def detector(shape=(1, 3, 16, 16)):
    net = Net(shape)
    return net.model(net.Relu(net.conv(net.x, shape[1], 8)))


def calls(script, tmp_path):
    """The arguments that a shell gives each tool."""
    (tools := tmp_path / "bin").mkdir()
    for name in TOOLS:
        (tools / name).write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
        (tools / name).chmod(0o755)
    settings = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "IMAGES": "/my photos", "SAMPLES": "/list"}
    done = subprocess.run(["sh", "-c", script], env=os.environ | settings, capture_output=True, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def after(words, flag):
    return words[words.index(flag) + 1]


@pytest.mark.skipif(os.name != "posix", reason="the commands are for a POSIX shell")
@pytest.mark.parametrize(("flags", "colours", "scale"), [((), "rgb", 1 / 255), (("--std", 255, "--swap-rb"), "bgr", 1)])
def test_the_printed_commands_carry_the_file_and_its_pixels(cli, tmp_path, flags, colours, scale):
    output = "it's $(touch made) `x` a.onnx"
    status, out, _ = cli("fuse", detector(), output, "--target", "bm1688", *flags)
    transform, calibration, deploy = calls(out[out.index("# To build") :], tmp_path)
    assert status == 0 and Path(after(transform, "--model_def")).samefile(output) and not list(tmp_path.rglob("made"))
    assert after(transform, "--pixel_format") == colours
    assert [float(each) for each in after(transform, "--scale").split(",")] == pytest.approx([scale] * 3)
    assert after(calibration, "--dataset") == "/my photos" and after(deploy, "--processor") == "bm1688"
    assert after(transform, "--mlir") == calibration[0] == after(deploy, "--mlir")


def test_a_file_that_extends_a_chip_gets_its_commands_in_json(cli):
    Path("mine.toml").write_text('extends = "bm1684x"')
    script = json.loads(cli("fuse", detector((1, 8, 16, 16)), "a.onnx", "--target", "mine.toml", "--json").out)
    assert "--data_list" in (text := "\n".join(script["sophgo"]["script"])) and "--processor bm1684x" in text


@pytest.mark.parametrize("flags", [("--target", "nnie"), ("--target", "bm1684x", "--dry-run"), ()])
def test_there_are_no_commands_without_a_file_for_sophgo(cli, flags):
    status, out, _ = cli("fuse", detector(), "a.onnx", *flags)
    assert status == 0 and "model_transform" not in out


@pytest.mark.parametrize(
    ("build", "stated"),
    [
        (lambda n: n.MaxPool(n.x, kernel_shape=[3, 3]), {"strides": [1, 1]}),
        (lambda n: n.ConvTranspose(n.x, np.ones((4, 4, 2, 3))), {"kernel_shape": [2, 3], "pads": [0] * 4}),
        (lambda n: n.Elu(n.x), {"alpha": 1}),
    ],
)
def test_defaults_that_the_compiler_gets_wrong_are_written_out(build, stated):
    net = Net()
    source = net.model(build(net))
    for target, expected in (("bm1684x", stated), (None, {})):
        (node,) = fused(source, target=target)[0].graph.node
        assert {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute if x.name in stated} == expected


@pytest.mark.parametrize(
    ("mode", "transform", "rounding", "stays"),
    [
        ("nearest", "asymmetric", "floor", True),
        ("nearest", "half_pixel", "round_prefer_floor", True),
        ("nearest", "half_pixel", "floor", False),
        ("linear", "align_corners", "floor", True),
        ("linear", "asymmetric", "floor", False),
    ],
)
def test_a_resize_that_the_compiler_misreads_is_lowered(mode, transform, rounding, stays):
    net, attrs = Net(), {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": rounding}
    result, _ = fused(net.model(net.Resize(net.x, "", np.float32([1, 1, 2, 2]), **attrs)), target="bm1684x")
    assert ("Resize" in ops(result)) == stays


def test_zeros_before_a_max_pool_come_from_a_convolution():
    net = Net()
    source = net.model(net.MaxPool(net.Pad(net.x, np.int64([0, 0, 0, 0, 0, 0, 1, 1])), kernel_shape=[2, 2]))
    assert ops(fused(source, target="bm1684x")[0]) == {"Conv": 1, "MaxPool": 1}
