"""The simulation behind `inspect --int8`, against numpy and onnxruntime's quantizer."""

import numpy as np
import pytest
from graphs import Net
from test_int8 import int8_error, samples, with_dead_channels

import onnxrep
from onnxrep.fit.int8.simulate import simulate_int8
from onnxrep.fit.samples import Samples
from onnxrep.fit.statistics import measure_ranges
from onnxrep.graph import load


@pytest.mark.parametrize("friendly", [False, True])
def test_it_agrees_with_onnxruntime_s_quantizer(friendly, tmp_path):
    model = onnxrep.fuse(with_dead_channels(), int8_friendly=friendly).model
    assert simulate_int8(load(model), samples()).per_tensor == pytest.approx(int8_error(model, tmp_path), rel=0.25)


def test_it_blames_the_merged_kernel_s_one_scale():
    result = simulate_int8(load(onnxrep.fuse(with_dead_channels()).model), samples())
    worst, *others = result.layers
    assert worst.centre_ratio > 100 and all(layer.centre_ratio is None for layer in others)
    assert worst.weights_per_tensor > 10 * max(worst.activations, *(layer.weights_per_tensor for layer in others))
    assert result.per_channel < result.per_tensor


def feeds(model, data):
    every, (source,) = Samples(data, range(len(data))), model.graph.inputs
    return every.feeds(source), every.batches(source)


def test_ranges_are_those_of_all_the_samples():
    net = Net((2, 3, 8, 8))
    model, data = load(net.model(name := net.Relu(net.x))), samples(6) - 0.4
    found, values = measure_ranges(model, [name], *feeds(model, data))[name], np.maximum(data, 0)
    for field, expected in {"highest": np.max, "mean": np.mean, "variance": np.var}.items():
        np.testing.assert_allclose(getattr(found, field), expected(values, (0, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(found.active, (data > 0).mean((0, 2, 3)))


def test_ranges_pool_an_axis_whose_size_depends_on_the_data():
    net = Net((1, 3))
    kept = net.Compress(net.x, net.Reshape(net.Greater(net.x, 0.0), [-1]), axis=1)
    model = load(net.model(kept))
    data = np.array([[1, 2, -1], [-1, -1, -1], [1, 7, 3]], np.float32)
    assert measure_ranges(model, [kept], *feeds(model, data))[kept].highest.tolist() == [7]


def test_a_quantized_model_is_refused():
    net = Net((1, 3, 8, 8))
    model = net.model(net.conv(net.DequantizeLinear(net.QuantizeLinear(net.x, 0.1), 0.1), 3))
    with pytest.raises(onnxrep.OnnxrepError, match="already quantized"):
        simulate_int8(load(model), samples())
