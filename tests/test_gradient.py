"""The backward pass, against finite differences in onnxruntime."""

import numpy as np
import pytest
from graphs import Net, run

from onnxrep.fit.gradient import Gradients
from onnxrep.graph import load

CASES = {
    "conv": lambda net, x: net.Conv(x, net.normal(6, 4, 3, 2), pads=[2, 0, 1, 1], strides=[2, 3], dilations=[2, 1]),
    "grouped": lambda net, x: net.conv(x, group=2),
    "depthwise": lambda net, x: net.Conv(x, net.normal(4, 1, 3, 3), group=4, pads=[1] * 4, strides=[2, 2]),
    "strided pointwise": lambda net, x: net.Conv(x, net.normal(5, 4, 1, 1), strides=[2, 2]),
    "dense": lambda net, x: net.Gemm(net.Flatten(x), net.normal(360, 3), alpha=0.5),
    "attention": lambda net, x: net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2]))), x),
    "silu": lambda net, x: net.silu(x),
    "hard swish": lambda net, x: net.HardSwish(x),
    "prelu": lambda net, x: net.PRelu(x, net.normal(4, 1, 1)),
    "clip": lambda net, x: net.Div(net.Clip(x, -0.5, 0.7), net.Exp(x)),
    "max pool": lambda net, x: net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    "average pool": lambda net, x: net.AveragePool(x, kernel_shape=[2, 3]),
    "gate": lambda net, x: net.Mul(x, net.Tanh(net.GlobalAveragePool(x))),
    "mean": lambda net, x: net.Sub(x, net.ReduceMean(x, axes=[-1])),
    "halves": lambda net, x: net.Concat(*net.Split(x, axis=1, outputs=2)[::-1], axis=2),
    "resize": lambda net, x: net.Resize(x, "", np.array([1.0, 1, 2, 2])),
    "pad": lambda net, x: net.Pad(x, [0, 0, 1, 2] * 2, mode="reflect"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_predicts_the_effect_of_a_small_change(name):
    net = Net(opset=14)
    source = net.model(CASES[name](net, net.x))
    model, x = load(source), net.normal(1, 4, 9, 10).astype(np.float32)
    (end,), gradients = model.graph.outputs, Gradients(model)
    values = gradients.forward({"x": x})
    seed = net.normal(*values[end.name].shape).astype(np.float32)
    gradient = dict(gradients.backward(values, {end: seed}))[model.graph.inputs[0]]
    change = (1e-3 * np.sign(gradient) + 1e-3 * net.normal(*x.shape)).astype(np.float32)
    (above,), (below,) = (run(source, {"x": x + sign * change}) for sign in (1, -1))
    assert (gradient * change).sum() == pytest.approx((seed * (above - below)).sum() / 2, rel=0.03)
