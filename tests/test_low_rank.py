"""Convolutions as products of two, and the order in which a search takes cheaper forms."""

import detectors
import numpy as np
import pytest
from graphs import Net, assert_same, ops
from onnxrep.passes import reduce_rank

import onnxrep
from onnxrep.algebra import CostModel
from onnxrep.algebra.low_rank import Factors, unfolded
from onnxrep.budget.forecast import Forecast
from onnxrep.fit.drift import undecoded_tensors
from onnxrep.fit.emphasis import Emphasis
from onnxrep.fit.factoring import Factoring
from onnxrep.fit.network import Network
from onnxrep.fit.search import Candidate, rungs
from onnxrep.graph import load, snapshot
from onnxrep.rewrite.driver import Driver


def low_rank(net, outputs, inputs, height, width, rank):
    """Made without onnxrep."""
    down, across = net.normal(rank, inputs, height), net.normal(outputs, rank, width)
    return np.einsum("rih,orw->oihw", down, across) / np.sqrt(rank * inputs * height * width)


def reduced(source, **ranks):
    Driver(model := load(source)).run([reduce_rank], fitted=ranks)
    return snapshot(model).to_proto()


def kernels(model):
    shapes = {each.name: tuple(each.dims) for each in model.graph.initializer}
    return [shapes[node.input[1]] for node in model.graph.node if node.op_type == "Conv"]


@pytest.mark.parametrize(
    ("kernel", "attrs"),
    [
        ((3, 3), {"pads": [1] * 4}),
        ((3, 3), {"pads": [0, 1, 2, 0], "strides": [2, 3]}),
        ((5, 3), {"pads": [2] * 4, "dilations": [1, 2]}),
        ((3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((1, 1), {"strides": [2, 2]}),
        ((1, 1), {"pads": [1] * 4}),
        ((1, 7), {"pads": [0, 3, 0, 3]}),
    ],
)
@pytest.mark.parametrize("outputs", [6, 20])
def test_a_kernel_of_low_rank_is_split_exactly(kernel, attrs, outputs):
    net = Net((2, 8, 9, 10))
    source = net.model(end := net.Conv(net.x, low_rank(net, outputs, 8, *kernel, 4), net.normal(outputs), **attrs))
    result = reduced(source, **{end: 4})
    assert kernels(result) == [(4, 8, kernel[0], 1), (outputs, 4, 1, kernel[1])]
    assert_same(source, result)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 5e-3)])
def test_a_dynamic_size_and_the_type_stay(dtype, tolerance):
    net = Net(("N", 8, "H", "W"), dtype=dtype)
    source = net.model(end := net.Conv(net.x, low_rank(net, 8, 8, 3, 3, 4), pads=[1] * 4, strides=[2, 2]))
    assert ops(result := reduced(source, **{end: 4})) == {"Conv": 2}
    assert_same(source, result, tolerance=tolerance)


def test_a_layer_without_a_fitted_rank_stays():
    net = Net((1, 8, 9, 10))
    source = net.model(net.Conv(net.x, low_rank(net, 8, 8, 3, 3, 2)))
    assert kernels(reduced(source, other=2)) == [(8, 8, 3, 3)]


@pytest.mark.parametrize("outputs", [6, 20])
def test_channels_that_were_removed_stay_zero_in_the_factors(outputs):
    kernel = low_rank(Net(), outputs, 8, 3, 3, 4)
    kernel[2], kernel[:, 5] = 0, 0
    factors = Factors.of(kernel, 6)
    assert not factors.across[2].any() and not factors.down[:, 5].any()
    np.testing.assert_allclose(factors.product, kernel, atol=1e-6)


def test_a_kernel_of_higher_rank_gets_its_nearest():
    kernel = Net().normal(6, 5, 3, 3)
    lost = np.linalg.svd(unfolded(kernel), compute_uv=False)[4:]
    assert np.square(Factors.of(kernel, 4).product - kernel).sum() == pytest.approx(np.square(lost).sum())


@pytest.mark.parametrize(("classes", "least"), [(3, 16), (40, 48)])
def test_layers_that_lead_to_scores_keep_a_direction_for_each_class(monkeypatch, classes, least):
    def features(net):
        x = net.Relu(net.conv(net.x, 3, 64, 8, strides=[8, 8], pads=[0] * 4))
        for stride in detectors.STRIDES:
            x = net.Relu(net.conv(x, 64, 64, strides=[1 + (stride > 8)] * 2))
            yield stride, net.Relu(net.conv(x, 64, 4, 1))

    monkeypatch.setattr(detectors, "features", features)
    model = load(onnxrep.fuse(detectors.yolov8(classes=classes), cut_head=True).model)
    network = Network(model, model.graph.inputs[0].shape[1:], undecoded_tensors(model))
    assert {min(ranks) for ranks in Factoring(network, CostModel(), 0).savings.values()} == {least}


@pytest.mark.parametrize(("build", "many"), [(detectors.yolov8, 64), (detectors.yolox, detectors.CLASSES)])
def test_by_ap50_the_many_fields_of_a_box_count_as_one_score(build, many):
    model = load(onnxrep.fuse(build(), cut_head=True).model)
    outputs = {each.name: np.zeros(each.shape, np.float32) for each in model.graph.outputs}
    plain, weighed = (Emphasis(model, list(outputs), by_ap50=each)(outputs) for each in (False, True))
    for name, values in outputs.items():
        assert plain[name] / weighed[name] == pytest.approx(many if values.shape[1] == many else 1)


def test_a_dear_first_form_does_not_hide_the_cheaper_ones_after_it():
    forms = [Candidate(*each) for each in (("a", 1, 8), ("b", 10, 10), ("c", 12, 30), ("d", 14, 32), ("e", 15, 90))]
    assert [(each.name, each.saving, each.sensitivity) for each in rungs(forms)] == [
        ("b", 10, 10),
        ("d", 4, 22),
        ("e", 1, 58),
    ]


def test_a_forecast_follows_its_trials():
    forecast = Forecast(Candidate(str(error), 0.1, error) for error in (4, 1, 3, 2))
    forecast.add(forecast.count_for(0.2), speed_up=1 / 0.9, loss=0.6)
    counts, speeds, losses = zip(*forecast.untried())
    assert counts == (1, 3, 4) and losses == pytest.approx([0.2, 1.2, 2])
    assert speeds == pytest.approx([1 / 0.95, 1 / 0.85, 1 / 0.8])
