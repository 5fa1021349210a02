"""Whole random graphs, with the oddities of real files: any exact passes, in any order, keep what they compute."""

import numpy as np
import onnx
from graphs import Net, assert_same, feed_for, fused
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxrep.passes import DEFAULT

import onnxrep
from onnxrep.graph import load, snapshot
from onnxrep.rewrite.driver import Driver

CHANNELS = 4


class Grower:
    """Every step maps tensors of one shape to another of that shape, so that any may follow any."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        side = None if rng.random() < 0.3 else 6
        self.net = Net((2, CHANNELS, side, side), opset=int(rng.choice([11, 13, 18])), seed=seed)
        self.tensors, self.kernels = [self.net.x], []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def recent(self):
        return self.tensors[-min(self.rng.geometric(0.5), len(self.tensors))]

    def vector(self):
        return self.rng.uniform(0.5, 1.5, CHANNELS) * self.rng.choice([1, 1, -1], CHANNELS)

    def conv(self, x):
        net = self.net
        if not self.kernels or self.rng.random() < 0.7:
            shape = (CHANNELS, self.pick([1, 2, 4]), self.pick([1, 3]), self.pick([1, 3]))
            self.kernels.append((net.constant(net.normal(*shape) / np.sqrt(np.prod(shape[1:]))), shape))
        weight, (_, columns, *kernel) = self.pick(self.kernels)
        weight = net.Identity(weight) if self.rng.random() < 0.2 else weight
        dilation = self.pick([1, 1, 2])
        pads = [self.pick([k // 2, k // 2, 0, k - 1]) * dilation for k in kernel]
        pads += [(k - 1) * dilation - before for k, before in zip(kernel, pads)]
        bias = [self.vector()] * self.pick([0, 1])
        return net.Conv(x, weight, *bias, pads=pads, dilations=[dilation] * 2, group=CHANNELS // columns)

    def norm(self, x):
        variance = np.abs(self.vector())
        variance[0] *= self.pick([0, 1, 1, 1])
        return self.net.BatchNormalization(x, self.vector(), self.vector(), self.vector(), variance, epsilon=0.1)

    def scale(self, x):
        operands = [x, self.vector().reshape(-1, 1, 1) if self.rng.random() < 0.7 else 1.5]
        op = self.pick(["Mul", "Add", "Sub", "Div"])
        return self.net.op(op, *operands[:: 1 if op == "Div" else self.pick([1, -1])])

    def join(self, x):
        return self.net.op(self.pick(["Add", "Add", "Sub", "Sum"]), x, self.recent())

    def block(self, x):
        return self.net.Add(*(self.pick([self.conv, self.norm])(self.pick([self.conv, str])(x)) for _ in range(2)))

    def shift(self, x):
        rows, columns = self.rng.integers(-1, 2, 2)
        return self.net.Pad(x, np.array([0, 0, rows, columns, 0, 0, -rows, -columns]), self.pick([0.0, 0.0, 0.5]))

    def pad_and_conv(self, x):
        padded = self.net.Pad(
            x, np.array([0, 0, 1, 1] * 2), self.pick([0.0, 0.5]), mode=self.pick(["constant", "edge"])
        )
        return self.net.conv(padded, pads=[0] * 4)

    def pool(self, x):
        return self.net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=self.pick([0, 1]))

    def stack(self, x):
        both = self.net.Concat(self.conv(x), self.recent(), axis=1)
        return self.net.conv(self.net.norm(both, 2 * CHANNELS), 2 * CHANNELS, kernel=self.pick([1, 3]))

    def pyramid(self, x):
        small = self.net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
        large = self.net.Resize(small, np.zeros(0), np.array([1.0, 1, 2, 2]), mode=self.pick(["nearest", "linear"]))
        both = self.net.Concat(*[large, self.recent()][:: self.pick([1, -1])], axis=1)
        return self.net.Sum(*(self.net.Tanh(self.net.conv(both, 8, kernel=1)) for _ in range(self.pick([1, 2]))))

    def channels_last(self, x):
        y = self.net.MatMul(self.net.Transpose(x, perm=[0, 2, 3, 1]), self.net.normal(CHANNELS, CHANNELS) / 2)
        return self.net.Transpose(self.net.Add(y, self.vector()), perm=[0, 3, 1, 2])

    def gate(self, x):
        net, attrs = self.net, {"alpha": self.pick([1.0, 0.5]), "beta": self.pick([1.0, -2.0])}
        pooled = self.norm(net.Flatten(net.GlobalAveragePool(x)))
        y = net.Gemm(pooled, net.normal(CHANNELS, CHANNELS), self.vector(), transB=self.pick([0, 1]), **attrs)
        return net.Mul(x, net.Reshape(net.Sigmoid(self.norm(y)), np.array([0, -1, 1, 1])))

    def plain(self, x):
        return self.net.op(self.pick(["Relu", "Tanh", "Identity", "Neg", "Dropout"]), x)

    def model(self, steps):
        kinds = [self.conv, self.norm, self.scale, self.join, self.block, self.plain] * 2
        kinds += [self.shift, self.pad_and_conv, self.pool, self.stack, self.pyramid, self.channels_last, self.gate]
        for _ in range(steps):
            self.tensors.append(self.pick(kinds)(self.recent()))
        inner = [tensor for tensor in self.tensors[1:-1] if self.rng.random() < 0.1]
        model = self.net.model(*inner, self.tensors[-1])
        for node in model.graph.node:
            node.name = self.pick([node.name, node.name, ""])
        for weight in model.graph.initializer if self.rng.random() < 0.2 else ():
            model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        return model


def feed(model, side=8):
    return feed_for(model, dynamic=side)


seeds, lengths = st.integers(0, 2**32), st.integers(1, 12)


@given(seeds, lengths)
@settings(max_examples=150)
def test_fuse_is_exact_and_final(seed, steps):
    source = Grower(seed).model(steps)
    result, _ = fused(source, feed(source), verify=False)
    assert_same(source, result, feed(source, 4))
    assert_same(source, result, {"x": np.float32(feed(source)["x"] > 0)})
    assert onnxrep.fuse(result, verify=False).model == result


@given(seeds, lengths, st.lists(st.sampled_from(DEFAULT), min_size=1, unique=True))
@settings(max_examples=150)
def test_any_passes_in_any_order(seed, steps, passes):
    source = Grower(seed).model(steps)
    model = load(source)
    Driver(model).run(passes)
    assert_same(source, snapshot(model).to_proto(), feed(source))


@given(seeds, lengths, st.sampled_from([11, 13, 17, 19, 21]))
@settings(max_examples=40)
def test_any_opset(seed, steps, opset):
    source = Grower(seed).model(steps)
    fused(source, feed(source), verify=False, opset=opset)


@given(seeds, lengths)
@settings(max_examples=30)
def test_duplicate_node_names(seed, steps):
    source, twins = Grower(seed).model(steps), Grower(seed).model(steps)
    for node in twins.graph.node:
        node.name = "twin"
    assert_same(source, onnxrep.fuse(twins).model, feed(source))


@given(seeds, lengths)
@settings(max_examples=60)
def test_a_nan_weight_stays_where_it_is(seed, steps):
    grower = Grower(seed)
    source = grower.model(steps)
    weights = [each for each in source.graph.initializer if each.data_type == each.FLOAT and len(each.dims) > 1]
    for weight in [grower.pick(weights)] if weights else ():
        weight.raw_data = np.float32("nan").tobytes() + weight.raw_data[4:]
    assert_same(source, onnxrep.fuse(source, verify=False).model, feed(source))
