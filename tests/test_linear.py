"""The view of a weighted layer, and running a network with other kernels or rounded tensors."""

import numpy as np
import pytest
from graphs import Net, run

from onnxrep.fit.network import Network, Variant
from onnxrep.graph import load, snapshot
from onnxrep.ops.linear import Linear
from onnxrep.rewrite.driver import Driver
from onnxrep.rewrite.rule import rule

IMAGE, ROWS = (1, 4, 5, 5), (1, 4)
LAYERS = {  # each has six outputs
    "grouped Conv": (IMAGE, lambda n: n.Conv(n.x, n.normal(6, 2, 3, 3), n.normal(6), group=2)),
    "grouped ConvTranspose": (IMAGE, lambda n: n.ConvTranspose(n.x, n.normal(4, 3, 2, 2), n.normal(6), group=2)),
    "Gemm": (ROWS, lambda n: n.Gemm(n.x, n.normal(4, 6), n.normal(6), alpha=0.5, beta=3.0)),
    "transposed Gemm": (ROWS, lambda n: n.Gemm(n.x, n.normal(6, 4), n.normal(1, 6), transB=1)),
    "MatMul": (ROWS, lambda n: n.MatMul(n.x, n.normal(4, 6))),
    "MatMul and Add": (ROWS, lambda n: n.Add(n.normal(6), n.MatMul(n.x, n.normal(4, 6)))),
}
SCALES = np.arange(1.0, 7)


def built(name):
    shape, build = LAYERS[name]
    net = Net(shape)
    return net.model(end := build(net)), end, np.random.default_rng(0).normal(size=shape).astype(np.float32)


def scaled(values, axis):
    return np.moveaxis(np.moveaxis(values, axis, -1) * SCALES, -1, axis)


@pytest.mark.parametrize("name", LAYERS)
def test_scaling_the_rows_of_a_kernel_scales_the_channels_of_the_result(name):
    source, end, x = built(name)

    @rule(("Conv", "ConvTranspose", "Gemm", "MatMul", "Add"), exact=False)
    def scale_rows(node, new):
        """Scale each output channel."""
        if node.output.name != end or node.made_by:
            return None
        layer = Linear.of(node)
        assert layer.kernel().shape == layer.shape
        return layer.draft(new, scaled(layer.kernel(), 0), layer.shift() * SCALES if layer.bias else None)

    Driver(model := load(source)).run([scale_rows])
    (actual,), (before,) = (run(each, {"x": x}) for each in (snapshot(model).to_proto(), source))
    np.testing.assert_allclose(actual, scaled(before, 1), atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_a_network_runs_any_layer_as_the_model_does(name):
    source, end, x = built(name)
    network = Network(load(source), x.shape[1:], [end])
    (expected,) = run(source, {"x": x})
    np.testing.assert_allclose(network.runner(Variant(), [end])({"x": x})[end], expected, atol=1e-5)


def test_an_add_is_no_bias_if_the_product_is_also_read_elsewhere():
    net = Net(ROWS)
    product = net.MatMul(net.x, net.normal(4, 6))
    model = load(net.model(net.Mul(net.Add(product, net.normal(6)), product)))
    assert [node.op for node in model.graph.nodes if Linear.of(node)] == ["MatMul"]
