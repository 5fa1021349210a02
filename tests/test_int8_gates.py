"""Scales through gated activations and shuffles, and what `--int8-friendly` says of the result."""

import numpy as np
import pytest
from graphs import Net, assert_same, fused, ops
from test_int8 import int8_error, samples

import onnxrep
from onnxrep.graph import load
from onnxrep.ops.gated import Gated

GAINS = np.logspace(-2, 1.3, 8)
SPELLINGS = {
    "silu": lambda net, x: net.silu(x),
    "hard swish": lambda net, x: net.HardSwish(x),
    "hard sigmoid": lambda net, x: net.Mul(net.HardSigmoid(x, alpha=1 / 6), x),
    "paddle": lambda net, x: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0),
}


def uneven(activation=SPELLINGS["silu"], gains=GAINS, kernel=3):
    """The first layer's channels differ a thousandfold, and the second needs them all."""
    net = Net(("n", 3, 8, 8), opset=14)
    weight = net.normal(8, 3, kernel, kernel)
    weight -= weight.mean((1, 2, 3), keepdims=True)
    x = activation(net, net.Conv(net.x, weight * gains.reshape(-1, 1, 1, 1)))
    return net.model(net.Conv(x, net.normal(4, 8, 1, 1) / gains.reshape(-1, 1, 1)))


@pytest.mark.parametrize("kernel", [1, 5], ids=["twin", "depthwise"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_an_open_gate_rescues_quiet_channels(name, kernel, tmp_path):
    source = uneven(SPELLINGS[name], kernel=kernel)
    result, report = fused(source, int8_friendly=True, calibrate=samples())
    assert report.rewrites["open-gates"] == 1 and not report.warnings and ops(result)["Conv"] == 3
    assert_same(source, result, {"x": 100 * samples(seed=5)})
    real = [int8_error(model, tmp_path, per_channel=True) for model in (source, result)]
    assert real[1] < 0.08 < 0.4 < real[0]
    assert [report.int8.before, report.int8.after] == pytest.approx(real, rel=0.5)


def test_a_gate_that_would_gain_nothing_stays_shut():
    source = uneven(gains=np.ones(8))
    assert ops(fused(source, int8_friendly=True, calibrate=samples())[0]) == ops(source)


@pytest.mark.parametrize("kernel", [1, 5])
@pytest.mark.parametrize("name", ["silu", "hard swish"])
def test_a_second_fuse_leaves_a_gate_open(name, kernel):
    result, _ = onnxrep.fuse(uneven(SPELLINGS[name], kernel=kernel), int8_friendly=True, calibrate=samples())
    assert ops(fused(result)[0]) == ops(result)


@pytest.mark.parametrize("name", ["silu", "hard swish"])
def test_an_open_gate_can_be_lowered(name):
    options = {"target": "nnie", "input_shapes": {"x": (1, 3, 8, 8)}, "calibrate": samples()}
    _, report = fused(uneven(SPELLINGS[name]), {"x": samples(1)}, int8_friendly=True, **options)
    assert report.illegal == [] and report.rewrites["open-gates"] == 1


@pytest.mark.parametrize(
    "other",
    [
        lambda net, x: net.Mul(x, net.HardSigmoid(x)),
        lambda net, x: net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)),
        lambda net, x: net.Mul(x, net.Sigmoid(net.Neg(x))),
        lambda net, x: net.Mul(net.x, net.HardSigmoid(x, alpha=1 / 6)),
    ],
)
def test_other_functions_are_no_gates(other):
    net = Net()
    model = load(net.model(other(net, net.conv(net.x))))
    assert not any(map(Gated.at, model.graph.nodes))


def test_scales_pass_a_shuffle(tmp_path):
    net = Net((1, 3, 8, 8))
    x = net.Relu(net.Conv(net.x, np.abs(net.normal(8, 3, 1, 1)) * GAINS.reshape(-1, 1, 1, 1)))
    shuffled = net.Reshape(net.Transpose(net.Reshape(x, [1, 2, 4, 8, 8]), perm=[0, 2, 1, 3, 4]), [1, 8, 8, 8])
    weight = net.normal(8, 8, 1, 1) / GAINS.reshape(2, 4).T.reshape(-1, 1, 1)
    source = net.model(net.Conv(shuffled, weight))
    options = {"int8_friendly": True, "calibrate": samples(), "only": "equalize-channels"}
    result, report = fused(source, **options)
    assert ops(result) == ops(source) and report.int8.after < 0.05 < 0.3 < report.int8.before


def test_it_says_when_the_model_will_still_be_ruined():
    source = uneven(lambda net, x: net.Softsign(net.Mul(x, net.Abs(x))), gains=np.logspace(-4, 0, 8))
    report = onnxrep.fuse(source, int8_friendly=True, calibrate=samples(), skip="open-gates").report
    assert report.int8.after > 0.25 and "will still ruin" in report.warnings[0]
    assert (report.int8.samples, report.int8.held_out, report.int8.in_float) == (8, True, None)
