"""The fitted steps of `--int8`, against onnxruntime's quantizer."""

import json

import numpy as np
import pytest
from graphs import Net, ops, run
from test_int8 import int8_error, kernels, samples
from test_int8_gates import uneven

import onnxrep
from onnxrep.fit.int8.bounds import _tried
from onnxrep.fit.int8.calibrated import Calibrated
from onnxrep.fit.int8.quantizer import rounded_kernel
from onnxrep.fit.int8.rounding import rounded_weights
from onnxrep.fit.int8.settle import settled_scales
from onnxrep.graph import load
from onnxrep.targets.quantizer import Quantizer
from onnxrep.targets.read import load_target

QUANTIZERS = [Quantizer(), Quantizer(per_channel=False), Quantizer(symmetric=False)]


def error(source, result, x):
    (expected,), (actual,) = (run(model, {"x": x}) for model in (source, result))
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=["per channel", "per tensor", "asymmetric"])
@pytest.mark.parametrize("group", [1, 2, 4])
def test_rounded_weights_stay_on_their_grid_and_beat_plain_rounding(quantizer, group):
    def layer(kernel, bias):
        net = Net((1, 4, 8, 8))
        return net.model(net.Conv(net.x, kernel, bias, group=group))

    rng = np.random.default_rng(0)
    kernel, bias = rng.normal(size=(8, 4 // group, 3, 3)), np.zeros(8)
    smooth = (rng.normal(size=(40, 1, 1, 1, 1)) + 0.1 * rng.normal(size=(40, 1, 4, 8, 8))).astype(np.float32) + 2
    source = layer(kernel, bias)
    (fitted,) = rounded_weights(load(source), quantizer, ({"x": x} for x in smooth[:39]), 39).values()
    np.testing.assert_allclose(rounded_kernel(fitted.kernel, quantizer), fitted.kernel, rtol=1e-5, atol=1e-7)
    plain = layer(rounded_kernel(kernel, quantizer), bias)
    assert error(source, layer(*fitted), smooth[39]) < 0.5 * error(source, plain, smooth[39])


def test_a_gate_that_is_always_nearly_shut_is_lifted(tmp_path):
    net = Net(("n", 3, 8, 8))
    x, levels = net.Relu(net.conv(net.x, 3, 8)), np.append(np.linspace(0.004, 0.02, 7), 2)
    gate = net.Conv(net.GlobalAveragePool(x), 1e-3 * net.normal(8, 8, 1, 1), (levels - 0.5) / 0.2)
    weight = net.normal(4, 8, 1, 1) / levels.clip(0, 1).reshape(-1, 1, 1)
    source = net.model(net.Conv(net.Mul(x, net.HardSigmoid(gate)), weight))
    exact, result = (
        onnxrep.fuse(source, calibrate=samples(), **{flag: True}).model for flag in ("int8_friendly", "int8")
    )
    assert int8_error(result, tmp_path, per_channel=True) < 0.4 * int8_error(exact, tmp_path, per_channel=True)
    assert error(source, result, samples(seed=3)) < 0.03


def test_an_outlier_that_counts_for_little_is_cut_off():
    net = Net(("n", 3, 8, 8))
    source = net.model(
        net.Tanh(net.conv(net.Tanh(net.conv(net.Relu(net.conv(net.x, 3, kernel=1, bias=False)), kernel=1))))
    )
    data = samples(64) - 0.5
    data[::8, :, 4, 4], data[1::8, :, 4, 4] = 200, -200
    result, report = onnxrep.fuse(source, int8=True, calibrate=data)
    assert ops(result)["Clip"] and report.rewrites["bound-outliers"] and report.int8.in_float < 0.05


def test_steps_that_would_harm_the_float_model_are_left_out(monkeypatch):
    from onnxrep.stages import int8_fit

    monkeypatch.setattr(int8_fit, "MOST_DRIFT", 0)
    source = uneven(gains=np.ones(8))
    result, report = onnxrep.fuse(source, int8=True, calibrate=samples())
    assert "fit-weights" not in report.rewrites and any("off their grid" in note for note in report.notes)
    assert error(source, result, samples()) < 1e-5


def test_boxes_and_scores_in_one_output_are_named_for_16_bits():
    net = Net(("n", 3, 8, 8))
    x = net.Relu(net.conv(net.x, 3))
    joined = net.Concat(net.Conv(x, 100 * net.normal(4, 4, 1, 1)), net.Sigmoid(net.conv(x)), axis=1)
    result, report = onnxrep.fuse(net.model(joined), int8=True, calibrate=samples())
    assert joined in report.int8.wide_tensors and report.int8.wide_share <= 0.1
    assert set(report.int8.wide_tensors) <= {name for node in result.graph.node for name in node.output}


@pytest.mark.parametrize("target", [None, "nnie", "rk3588"])
def test_the_fit_survives_lowering_and_a_second_fuse(target):
    options = {"target": target, "input_shapes": {"x": (1, 3, 8, 8)}}
    result, report = onnxrep.fuse(uneven(), int8=True, calibrate=samples(), **options)
    again = onnxrep.fuse(result, **options).model
    assert report.check.passed and not report.illegal and ops(again) == ops(result)
    assert all(map(np.array_equal, kernels(result).values(), kernels(again).values()))
    assert error(uneven(), result, samples(1, seed=3)) < 0.05


def test_the_command_says_what_is_not_exact_and_what_it_costs(cli):
    np.savez("samples.npz", samples())
    ran = cli("fuse", uneven(), "out.onnx", "--int8", "--calibrate", "samples.npz")
    said = " ".join(ran.out.split())
    assert ran.status == 0 and "That is not exact" in said and "on 8 samples that were not fitted; before" in said
    found = json.loads(cli("fuse", uneven(), "out.onnx", "--int8", "--calibrate", "samples.npz", "--json").out)["int8"]
    assert found["in_float"] < found["after"] < found["before"] / 5


def test_the_value_of_a_flat_background_is_put_on_the_grid():
    net, backgrounds = Net((1, 1, 16, 16)), np.array([1.5, 2.5, 3.4, 4.0])
    name = net.Relu(net.Conv(net.x, np.ones((4, 1, 1, 1)), backgrounds))
    model = load(net.model(net.AveragePool(net.conv(name, kernel=1), kernel_shape=[8, 8])))
    images = np.zeros((16, 1, 1, 16, 16), np.float32)
    images[0, ..., 0, 0] = 300
    feeds, tensor = [{"x": image} for image in images], model.graph.tensors()[name]
    calibrated = Calibrated(model, Quantizer(), feeds, len(feeds))
    scales, bounds = settled_scales(calibrated, {tensor: (0, 255)}, {tensor: 1}, 1, feeds[1:])
    settled = backgrounds * scales[tensor]
    assert bounds == {tensor: (0, 255)} and settled[3] == 4 and np.abs(settled - settled.round()).max() < 0.05


@pytest.mark.parametrize(("target", "quantizer"), list(zip([None, "caffe", "rv1106"], QUANTIZERS)))
def test_the_weights_go_on_the_grid_of_the_target(target, quantizer):
    net = Net((1, 3, 8, 8))
    result, _ = onnxrep.fuse(net.model(net.conv(net.x, 3)), int8=True, calibrate=samples(), target=target)
    (kernel,) = kernels(result).values()
    fits = [np.allclose(rounded_kernel(kernel, each), kernel, 1e-5, 1e-7) for each in QUANTIZERS]
    assert fits == [each == quantizer for each in QUANTIZERS]


def test_a_target_s_own_table_is_merged_and_checked(tmp_path):
    (path := tmp_path / "chip.toml").write_text('extends = "rk3588"\n[int8]\nfuses = ["Relu"]')
    assert load_target(path).int8 == Quantizer(symmetric=False, fuses=["Relu"], tables=True)
    path.write_text('extends = "rk3588"\n[int8]\nper_chanel = false')
    with pytest.raises(onnxrep.OnnxrepError, match="did you mean 'per_channel'"):
        load_target(path)


def test_a_hard_swish_is_never_cut_off_where_it_still_bends():
    net = Net((1, 3, 8, 8), opset=14)
    model = load(net.model(net.conv(net.HardSwish(name := net.conv(net.x, 3)))))
    feeds = [{"x": 20 * each[None]} for each in samples() - 0.5]
    floors, ceilings = _tried(Calibrated(model, Quantizer(tables=True), feeds, len(feeds)), model.graph.tensors()[name])
    assert set(floors) == {-3} and ceilings[-1] < ceilings[0]
