import json
from math import inf

import numpy as np
import onnx
import pytest
from graphs import OLD_RUNTIME, Net, assert_same, feed_for, ops, run

import onnxrep
from onnxrep.errors import CannotCheck, Mismatch, TooMuchDrift
from onnxrep.fit.drift import undecoded_tensors
from onnxrep.graph import load

ONE = np.array(1.0)
SPELLINGS = {
    "sigmoid last": lambda n, x: n.Mul(x, n.Sigmoid(x)),
    "sigmoid first": lambda n, x: n.Mul(n.Sigmoid(x), x),
    "with a beta of 1": lambda n, x: n.Mul(x, n.Sigmoid(n.Mul(ONE, x))),
    "through identities": lambda n, x: n.Mul(n.Identity(x), n.Identity(n.Sigmoid(x))),
    "as a quotient": lambda n, x: n.Div(x, n.Add(ONE, n.Exp(n.Neg(x)))),
    "as a reciprocal": lambda n, x: n.Mul(x, n.Reciprocal(n.Add(n.Exp(n.Mul(x, -ONE)), ONE))),
    "swish": lambda n, x: n.Swish(x),
    "quick gelu": lambda n, x: n.QuickGelu(x, alpha=1.0, domain="com.microsoft"),
    "leaky": lambda n, x: n.LeakyRelu(x, alpha=0.1),
    "leaky as a maximum": lambda n, x: n.Max(n.Mul(x, ONE / 10), x),
}


def blocks(activation, finish=lambda net, x: x, **options):
    net = Net(**options)
    graph = net.graph(finish(net, net.conv(activation(net, net.repvgg(activation(net, net.repvgg(net.x)))))))
    graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    opsets = [onnx.helper.make_opsetid("", net.opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_the_relu_network(spelling):
    if spelling == "swish" and OLD_RUNTIME:
        pytest.skip("Swish needs opset 24")
    opset = 24 if spelling == "swish" else 13
    result, report = onnxrep.fuse(blocks(SPELLINGS[spelling], opset=opset), relu=True, max_drift=inf)
    assert ops(result) == {"Conv": 3, "Relu": 2}
    assert_same(blocks(lambda net, x: net.Relu(x), opset=opset), result)
    assert (report.drift.swapped, report.drift.activations) == (2, 2)
    assert report.check.passed


@pytest.mark.parametrize(
    "other",
    [
        lambda n, x: n.Mul(x, n.Sigmoid(n.conv(n.GlobalAveragePool(x), kernel=1))),
        lambda n, x: n.Mul(x, n.Sigmoid(n.Neg(x))),
        lambda n, x: n.Mul(x, n.Sigmoid(n.Mul(x, ONE * 1.702))),
        lambda n, x: n.Div(n.Add(ONE, n.Exp(n.Neg(x))), n.Abs(x)),
        lambda n, x: n.Max(x, n.Neg(x)),
    ],
)
def test_lookalikes_stay(other):
    source = blocks(other)
    result, report = onnxrep.fuse(source, relu=True)
    assert_same(source, result, tolerance=1e-3)
    assert report.drift is None
    assert "changed nothing" in report.notes[-1]


def test_a_sigmoid_that_is_also_an_output_stays():
    net = Net()
    gate = net.Sigmoid(x := net.conv(net.x))
    result, _ = onnxrep.fuse(net.model(net.Mul(x, gate), gate), relu=True, max_drift=inf)
    assert ops(result) == {"Conv": 1, "Sigmoid": 1, "Relu": 1}


@pytest.mark.parametrize("verify", [True, False])
def test_drift_is_the_rms_difference_over_the_spread_before_a_softmax(verify):
    logits = blocks(Net.silu)
    feed = feed_for(logits)
    (expected,), (actual,) = run(logits, feed), run(blocks(lambda net, x: net.Relu(x)), feed)
    source = blocks(Net.silu, lambda net, x: net.Softmax(net.Flatten(x)))
    _, report = onnxrep.fuse(source, relu=True, max_drift=inf, input_data=feed, verify=verify)
    assert report.drift.drift == pytest.approx(np.sqrt(np.mean((actual - expected) ** 2)) / expected.std(), rel=1e-3)


def test_drift_is_measured_before_a_selection():
    net = Net()
    scores = net.conv(net.silu(net.conv(net.x)))
    best = net.TopK(net.Flatten(net.Sigmoid(scores)), np.array([3]), outputs=2)
    assert undecoded_tensors(load(net.model(*best))) == [scores]


def test_past_the_limit_nothing_is_written_and_the_way_on_is_named(cli, tmp_path):
    source = blocks(Net.silu)
    status, out, err = cli("fuse", source, "out.onnx", "--relu", "--json")
    drift = json.loads(out)["drift"]
    assert status == 4 and drift["drift"] > drift["limit"]
    assert err.index("--calibrate") < err.index("--max-drift inf")
    assert not (tmp_path / "out.onnx").exists()
    status, out, _ = cli("fuse", source, "out.onnx", "--relu", "--max-drift", drift["drift"] * 1.01)
    assert status == 0 and "Swapped 2 of 2" in out
    assert ops(onnx.load("out.onnx"))["Relu"] == 2


def test_nan_never_passes():
    source = blocks(Net.silu, lambda net, x: net.Log(x))
    with pytest.raises(TooMuchDrift, match="not finite"):
        onnxrep.fuse(source, relu=True, max_drift=inf, verify=False)


def test_a_model_that_cannot_run_is_only_swapped_without_a_limit():
    source = blocks(Net.silu, lambda net, x: net.Unheard(x, domain="com.microsoft"))
    with pytest.raises(CannotCheck, match="--max-drift inf"):
        onnxrep.fuse(source, relu=True, verify=False)
    result, report = onnxrep.fuse(source, relu=True, verify=False, max_drift=inf)
    assert ops(result)["Relu"] == 2
    assert "could not be measured" in report.warnings[0]


def test_a_wrong_exact_step_is_caught_although_any_drift_is_allowed():
    @onnxrep.rule("Tanh")
    def wrong(node, new):
        return new.op("Softsign", node.inputs[0])

    with pytest.raises(Mismatch):
        onnxrep.fuse(blocks(Net.silu, lambda net, x: net.Tanh(x)), relu=True, max_drift=inf, passes=[wrong])


def test_a_second_run_changes_nothing():
    source = blocks(lambda net, x: net.Mul(net.silu(x), np.array(2.0)))
    once, _ = onnxrep.fuse(source, relu=True, max_drift=inf)
    assert onnxrep.fuse(once, relu=True).model == once
