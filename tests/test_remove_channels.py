"""Channels that are constant or unread go, and every result keeps its values."""

import numpy as np
import onnx
import pytest
from graphs import Net, fused, ops
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxrep


def conv(net, x, cin=8, cout=8, kernel=3, rows=(), columns=(), bias=0.0, group=1, **attrs):
    """The filters in `rows` are zero and have this bias, and the inputs in `columns` of each group are unread."""
    weight, shift = net.normal(cout, cin // group, kernel, kernel) / kernel / np.sqrt(cin / group), net.normal(cout)
    weight[list(rows)], weight[:, list(columns)], shift[list(rows)] = 0, 0, bias
    return net.Conv(x, weight, shift, group=group, **{"pads": [kernel // 2] * 4, **attrs})


def kernels(model):
    shapes = {weight.name: tuple(weight.dims[:2]) for weight in model.graph.initializer}
    return [shapes[node.input[1]] for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm")]


def narrowed(net, *outputs, **options):
    return kernels(fused(net.model(*outputs), verify=False, **options)[0])


@pytest.mark.parametrize(("bias", "kernel", "width"), [(0, 3, 5), (-1, 3, 5), (1, 1, 5), ([1, 2, 3], 3, 6)])
def test_a_constant_goes_into_the_bias_or_one_stays_for_the_border(bias, kernel, width):
    net = Net((1, 8, 6, 7))
    y = conv(net, net.Relu(conv(net, net.x, rows=[0, 3, 4], bias=bias)), kernel=kernel)
    assert narrowed(net, y) == [(width, 8), (8, width)]


def test_unread_channels_go_layer_by_layer():
    net = Net((1, 8, 6, 7))
    y = conv(net, net.silu(conv(net, net.Relu(conv(net, net.x)), group=8)), columns=[1, 2])
    assert narrowed(net, y) == [(6, 8), (6, 1), (8, 6)]


def test_a_gate_and_a_classifier_lose_them_too():
    net = Net((None, 8, 3, 4))
    y = net.Relu(conv(net, net.x, rows=[0, 1]))
    gate = conv(net, net.Relu(conv(net, net.GlobalAveragePool(y), 8, 4, 1)), 4, 8, 1)
    y = net.Gemm(net.Flatten(net.Mul(y, net.Sigmoid(gate))), net.normal(5, 96), net.normal(5), transB=1)
    assert narrowed(net, y) == [(6, 8), (4, 6), (6, 4), (5, 72)]


def test_a_sum_loses_only_what_is_dead_in_every_term():
    net = Net((1, 8, 6, 7))
    x = net.Relu(conv(net, net.x, rows=[0, 1, 2]))
    y = net.Add(x, conv(net, net.Relu(conv(net, x)), rows=[1, 2, 3]))
    assert narrowed(net, conv(net, net.Relu(y))) == [(6, 8), (8, 6), (6, 8), (8, 6)]


def test_groups_stay_equally_wide():
    net = Net((1, 8, 6, 7))
    assert narrowed(net, conv(net, net.Relu(conv(net, net.x, rows=[0, 1, 2, 7])), group=2)) == [(6, 8), (8, 3)]


def test_an_output_keeps_its_channels_and_its_sibling_does_not():
    net = Net((1, 8, 6, 7))
    left, right = net.Split(net.Relu(conv(net, net.x, rows=[0, 5, 6])), axis=1, outputs=2)
    assert narrowed(net, left, conv(net, right, 4)) == [(6, 8), (8, 2)]


def test_a_part_that_is_cut_off_is_not_computed():
    net = Net((1, 8, 6, 7))
    y = net.Slice(net.Relu(conv(net, net.x)), *np.array([[2], [5], [1]]))
    result, _ = fused(net.model(y), verify=False)
    assert kernels(result) == [(3, 8)] and not ops(result)["Slice"]


def test_a_measured_tensor_still_gives_its_old_shape():
    net = Net((1, 8, None, None))
    y = net.Relu(conv(net, net.x, rows=[0, 1]))
    assert narrowed(net, conv(net, y), net.Shape(y)) == [(6, 8), (8, 6)]


def test_an_unread_part_of_a_split_may_stay_whole():
    net = Net((1, 8, 6, 7))
    y = net.Relu(conv(net, net.x, rows=[5, 6]))
    _, right = net.Split(y, axis=1, outputs=2)
    assert narrowed(net, conv(net, right, 4), conv(net, y)) == [(6, 8), (8, 2), (8, 6)]


def test_a_matmul_gains_a_bias_and_loses_outputs_at_once():
    net = Net((1, 5, 8))
    mask = np.arange(8) > 2
    y = net.Sigmoid(net.MatMul(net.x, net.normal(8, 8) * mask))
    y = net.MatMul(net.Tanh(net.MatMul(y, net.normal(8, 8) * mask)), net.normal(8, 8))
    result, _ = fused(net.model(y), verify=False)
    assert sorted(tuple(w.dims) for w in result.graph.initializer) == [(5,), (5, 5), (5, 8), (8, 5)]


def test_a_zeroed_norm_before_its_activation():
    net = Net((1, 8, 6, 7))
    gain = np.array([0, 1, 0, 1, 1, 1, 1, 1.0])
    y = net.BatchNormalization(net.Relu(conv(net, net.x)), gain, gain, net.normal(8), np.ones(8))
    assert narrowed(net, conv(net, net.Relu(y))) == [(6, 8), (8, 6)]


@pytest.mark.parametrize(("multiple", "width"), [(1, 48), (32, 64)])
def test_widths_are_rounded_up(tmp_path, multiple, width):
    target = tmp_path / "chip.toml"
    target.write_text(f"allow_unlisted = true\n[costs]\nchannel_multiple = {multiple}\n")
    net = Net((1, 8, 4, 4))
    y = conv(net, net.Relu(conv(net, net.x, 8, 96, rows=range(61))), 96)
    assert narrowed(net, y, target=target) == [(width, 8), (8, width)]


@pytest.mark.parametrize("cin", [8, 512])
def test_one_dead_filter_is_found_in_a_file(tmp_path, cin):
    net = Net((1, cin, 4, 4))
    onnx.save(net.model(conv(net, net.Relu(conv(net, net.x, cin, rows=[7])))), tmp_path / "m.onnx")
    assert kernels(onnxrep.fuse(tmp_path / "m.onnx")[0]) == [(7, cin), (8, 7)]


def test_channels_that_an_operator_mixes_or_a_run_kept_stay():
    net = Net((1, 8, 6, 7))
    assert narrowed(net, conv(net, net.Softmax(conv(net, net.x, rows=[0]), axis=1))) == [(8, 8)] * 2
    net = Net((1, 8, 6, 7))
    source = net.model(conv(net, kept := net.Relu(conv(net, net.x, rows=[0]))))
    onnx.helper.set_model_props(source, {"onnxrep": f'{{"version": 2, "kept": {{"{kept}": "exact"}}}}'})
    assert kernels(fused(source, verify=False)[0]) == [(8, 8)] * 2


def random_step(net, draw, pool):
    """One more tensor of 8 channels, from those there are."""
    x, other = (draw(st.sampled_from(pool[-3:])) for _ in range(2))
    dead = lambda count: draw(st.sets(st.integers(0, count - 1)))  # noqa: E731

    def layer(x, cin=8, cout=8, kernel=None):
        group = draw(st.sampled_from([g for g in (1, 1, 2, cin) if cout % g == 0]))
        masks = {"rows": dead(cout), "columns": dead(cin // group) if draw(st.booleans()) and group < cin else ()}
        bias = draw(st.sampled_from([0, 1])) * net.normal(len(masks["rows"]))
        return conv(net, x, cin, cout, kernel or draw(st.sampled_from([1, 3])), bias=bias, group=group, **masks)

    def mask(*shape):
        return (net.normal(8) * [i not in gone for gone in [dead(8)] for i in range(8)]).reshape(shape)

    def halves():
        left, right = net.Split(x, axis=1, outputs=2)
        pool.insert(0, net.Concat(left, left, axis=1))
        return layer(net.Concat(right, net.Relu(layer(right, 4, 4)), other, axis=1), 16)

    def last_axis():
        y = net.Relu(net.Add(net.MatMul(net.Transpose(x, perm=[0, 2, 3, 1]), net.normal(8, 8) * mask(8)), mask(8)))
        return net.Transpose(net.MatMul(y, net.normal(8, 8) * mask(8, 1)), perm=[0, 3, 1, 2])

    def linear_gate():
        y = net.Gemm(net.ReduceMean(x, axes=[2, 3], keepdims=0), net.normal(8, 8) * mask(8), mask(8))
        return net.Mul(x, net.Reshape(net.HardSigmoid(y), np.array([-1, 8, 1, 1])))

    def enlarged():
        y = net.ConvTranspose(x, net.normal(8, 4, 2, 2) * mask(8, 1, 1, 1), mask(8), strides=[2, 2], group=2)
        return net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2])

    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    border = np.array([0, 0, 1, 1] * 2)
    steps = [
        *[lambda: net.Relu(layer(x))] * 3,
        lambda: net.silu(layer(x)),
        lambda: layer(x),
        lambda: net.op(draw(st.sampled_from(["Add", "Sub", "Mul", "Max"])), x, other),
        lambda: net.Clip(net.Add(x, mask(8, 1, 1)), 0.0, 6.0),
        lambda: net.PRelu(net.Mul(mask(1, 8, 1, 1), x), net.normal(8, 1, 1)),
        lambda: net.Add(x, net.normal(8, 5, 6)),
        lambda: net.Mul(x, net.Sigmoid(conv(net, other, 8, 1))),
        lambda: net.BatchNormalization(x, mask(8), mask(8), net.normal(8), np.ones(8)),
        lambda: net.AveragePool(x, count_include_pad=draw(st.integers(0, 1)), **window),
        lambda: net.MaxPool(net.Pad(x, border, mode=draw(st.sampled_from(["constant", "edge"]))), kernel_shape=[3, 3]),
        lambda: net.MaxPool(net.Resize(x, "", np.float32([1, 1, 2, 2])), kernel_shape=[2, 2], strides=[2, 2]),
        lambda: layer(net.Tanh(net.Slice(x, *np.array([[-6], [6], [1]]))), 4),
        lambda: net.Concat(*net.Split(x, axis=3, outputs=2)[::-1], axis=3),
        lambda: net.Softmax(x, axis=1),
        halves,
        last_axis,
        linear_gate,
        enlarged,
    ]
    return draw(st.sampled_from(steps))()


@given(st.data())
@settings(max_examples=100)
def test_random_masked_networks_keep_their_values_and_never_grow(data):
    net = Net((2, 8, 5, 6))
    pool = [net.Relu(conv(net, net.x, rows=data.draw(st.sets(st.integers(0, 7)))))]
    for _ in range(data.draw(st.integers(1, 7))):
        pool.append(random_step(net, data.draw, pool))
    tapped = data.draw(st.sets(st.sampled_from(pool), max_size=1))
    source = net.model(conv(net, pool[-1]), *tapped)
    result, report = fused(source, verify=False, only=["remove-channels"])
    assert report.after.macs <= report.before.macs
    assert report.after.nodes <= report.before.nodes + ops(source)["MatMul"]  # each may gain a bias
    assert not onnxrep.fuse(result, verify=False, only=["remove-channels"])[1].rewrites
    fused(source, verify=False)
