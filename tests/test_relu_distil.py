"""Distillation, for a number of steps, which is the same on any machine."""

import os
from importlib import import_module
from itertools import count

import detectors
import numpy as np
import pytest
from graphs import Net, ops, run
from test_calibrate import SHAPE, chain, dense, fit, samples, squeeze_excite_and_shortcut, true_drift

import onnxrep
from onnxrep.fit import allowance
from onnxrep.fit.emphasis import Emphasis
from onnxrep.fit.network import Network
from onnxrep.graph import load

torch = import_module("torch") if os.environ.get("REQUIRE_TORCH") else pytest.importorskip("torch")

from onnxrep.fit.distil import distiller  # noqa: E402
from onnxrep.fit.distil.interpreter import Interpreter, as_tensor  # noqa: E402
from onnxrep.fit.distil.whitened import WhitenedLayer  # noqa: E402


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(distiller, "LARGEST_BATCH", 16)
    monkeypatch.setattr(distiller, "best_device", lambda: torch.device("cpu"))
    torch.set_num_threads(1)


def distilled(source, data=None, steps=300, **options):
    return fit(source, data, budget=None, steps=steps, **options)


GRAPHS = {
    "dense": dense,
    "squeeze-excite": squeeze_excite_and_shortcut,
    "uneven padding": lambda n: n.conv(n.x, strides=[2, 1], pads=[0, 1, 1, 2], dilations=[1, 2], group=2),
    "strided pointwise": lambda n: n.conv(n.x, kernel=1, strides=[2, 2]),
    "max pool": lambda n: n.MaxPool(n.x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "average pool": lambda n: n.AveragePool(n.x, kernel_shape=[3, 3], pads=[1] * 4),
    "nearest": lambda n: n.Resize(n.x, "", np.array([1, 1, 2, 2.0]), mode="nearest"),
    "linear": lambda n: n.Resize(n.x, "", np.array([1, 1, 2, 2.0]), mode="linear"),
    "transposed": lambda n: n.ConvTranspose(n.x, n.normal(4, 2, 2, 2), strides=[2, 2]),
    "split": lambda n: n.Concat(*n.Split(n.x, [1, 3], axis=1, outputs=2)[::-1], axis=1),
    "slice": lambda n: n.Slice(n.x, [1], [9], [3], [2]),
    "pad and clip": lambda n: n.Clip(n.Pad(n.x, [0, 0, 1, 0, 0, 0, 2, 3], 0.25), 0.0, 0.5),
    "attention": lambda n: n.Softmax(n.MatMul(x := n.Reshape(n.x, [1, 4, 90]), n.Transpose(x, perm=[0, 2, 1]))),
    "mish and gelu": lambda n: n.Mul(x := n.Mul(n.x, n.Tanh(n.Softplus(n.x))), n.Sigmoid(n.Mul(x, np.array(1.702)))),
    "hard swish": lambda n: n.Mul(n.x, n.HardSigmoid(n.x, alpha=1 / 6)),
    "norm and mean": lambda n: n.ReduceMean(n.HardSigmoid(n.norm(n.x)), axes=[2, 3], keepdims=0),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_torch_computes_on_a_batch_what_onnxruntime_does_one_by_one(name):
    net = Net()
    source, batch = net.model(end := GRAPHS[name](net)), samples(3)
    network = Network(load(source), SHAPE, [end])
    parameters = {name: tuple(map(as_tensor, weights)) for name, weights in network.free.items()}
    expected = np.concatenate([run(source, {"x": x[None]})[0] for x in batch])
    np.testing.assert_allclose(Interpreter(network)(as_tensor(batch), parameters, ())[end], expected, atol=1e-4)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_step_leaves_no_tensor_behind_on_the_cpu(name):
    """torch refuses to mix its `meta` device with the CPU, as it does a GPU."""
    net, device, rng = Net(), torch.device("meta"), np.random.default_rng(0)
    source = net.model(end := net.Mul(y := GRAPHS[name](net), y))
    network = Network(load(source), SHAPE, [end])
    layers = {name: WhitenedLayer(network.layers[name], weights, device) for name, weights in network.free.items()}
    parameters = {name: (layer.kernel, layer.bias) for name, layer in layers.items()}
    values = Interpreter(network, device)(as_tensor(samples(3), device).requires_grad_(), parameters, ())
    values[end].sum().backward()
    for name, layer in layers.items():
        layer.observe(*(rng.normal(size=values[each].shape) for each in (layer.layer.source.name, name)), rng)
        layer.whiten()
        layer.step(0.1)
    assert {each.device for each in values.values()} == {device}


def test_steps_and_a_seed_repeat_a_run():
    first, again, other = (distilled(chain(), steps=40, seed=seed) for seed in (1, 1, 2))
    assert "distillation" in first.report.drift.method and first.model == again.model
    assert first.model.graph != other.model.graph


def test_a_budget_ends_the_run(monkeypatch):
    clock = count()
    monkeypatch.setattr(allowance, "monotonic", lambda: next(clock) / 6)
    monkeypatch.setattr(allowance, "TICKS", 1)
    assert "distillation" in fit(chain(), budget=0.5).report.drift.method
    assert 180 <= next(clock) < 190


def test_distillation_improves_on_least_squares():
    source = chain()
    (start, _), (result, report) = fit(source), distilled(source)
    assert "distillation" in report.drift.method and ops(result) == ops(start)
    assert true_drift(source, result) < 0.9 * true_drift(source, start)


def test_distillation_swaps_more_within_a_bound():
    source = chain()
    bound = 0.95 * fit(source).report.drift.drift
    assert fit(source, max_drift=bound).report.drift.swapped < 3
    drift = distilled(source, max_drift=bound).report.drift
    assert drift.swapped == 3 and drift.drift <= bound


@pytest.mark.parametrize("rate", [1e-7, 1e-2])
def test_the_rate_finds_its_level(monkeypatch, rate):
    monkeypatch.setattr(distiller, "FIRST_RATE", rate)
    assert distilled(chain()).report.drift.drift < 0.95 * fit(chain()).report.drift.drift


def test_a_run_that_diverges_is_dropped(monkeypatch):
    monkeypatch.setattr(distiller, "FIRST_RATE", 1e4)
    assert distilled(chain(), steps=20).model.graph == fit(chain()).model.graph


@pytest.mark.parametrize("build", [detectors.yolov5, detectors.yolov8])
def test_both_kinds_of_head_are_distilled(build):
    # In blocks, since a zoomed view of plain noise is smoother than any sample.
    data = samples(60, (3, detectors.HEIGHT // 16, detectors.WIDTH // 16)).repeat(16, 2).repeat(16, 3)
    assert "distillation" in distilled(build(), data, 120).report.drift.method


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda net, x: net.Softsign(x), "cannot run the Softsign"),
        (lambda net, x: net.Concat(x, x, axis=0), "differs from onnxruntime's"),
    ],
)
def test_a_model_that_torch_would_get_wrong_is_left_to_least_squares(between, reason):
    net = Net()
    source = net.model(net.conv(between(net, net.silu(net.conv(net.x)))))
    result, report = distilled(source)
    assert reason in report.warnings[0] and result.graph == fit(source).model.graph


def test_an_error_at_an_object_outweighs_one_in_the_background():
    model = load(onnxrep.fuse(detectors.yolov5(), cut_head=True).model)
    expected = {each.name: np.full(each.shape, -9, np.float32) for each in model.graph.outputs}
    name, emphasis = model.graph.outputs[0].name, Emphasis(model, list(expected))
    expected[name][0, 4, 0, 0] = 5

    def error(cell):
        actual = expected | {name: expected[name].copy()}
        actual[name][0, 0, 0, cell] += 0.1
        return emphasis.error([(expected, actual)])

    assert error(0) > 5 * error(1)
