import numpy as np
import onnx
import pytest
from graphs import Net, assert_same, feed_for, fused, ops, run
from onnx import helper

import onnxrep


def only_conv(model):
    (conv,) = (node for node in model.graph.node if node.op_type == "Conv")
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in conv.attribute}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("stride", "group"), [(1, 1), (2, 1), (1, 2), (1, 4), (2, 4)])
def test_repvgg_block(rank, stride, group):
    net = Net((2, 4, *(9, 8, 7)[:rank]))
    result, report = fused(net.model(net.Relu(net.repvgg(net.x, stride=stride, rank=rank, group=group))))
    assert ops(result) == {"Conv": 1, "Relu": 1}
    assert (only_conv(result)["kernel_shape"], only_conv(result)["group"]) == ([3] * rank, group)
    assert report.after.macs < report.before.macs and report.check.passed and not report.unmerged


@pytest.mark.parametrize("opset", [9, 11, 15, 21, onnx.defs.onnx_opset_version()])
def test_opsets_are_kept(opset):
    net = Net(opset=opset)
    source = net.model(net.repvgg(net.x))
    result, report = onnxrep.fuse(source)
    assert ops(result) == {"Conv": 1} and report.check.passed
    assert (result.opset_import, result.ir_version) == (source.opset_import, source.ir_version)


def test_fp16():
    net = Net(dtype=np.float16)
    source = net.model(net.repvgg(net.x))
    result, report = onnxrep.fuse(source)
    assert ops(result) == {"Conv": 1} and report.check.tolerance == 1e-2
    assert_same(source, result, tolerance=1e-2)


def test_fp64_is_checked_on_a_copy_and_keeps_its_type():
    net = Net(dtype=np.float64)
    result, report = onnxrep.fuse(net.model(net.repvgg(net.x)))
    assert ops(result) == {"Conv": 1} and report.check.passed
    assert {weight.data_type for weight in result.graph.initializer} == {onnx.TensorProto.DOUBLE}


def test_a_fold_that_overflows_fp16_is_declined():
    net = Net(dtype=np.float16)
    conv = net.Conv(net.x, np.full((4, 4, 1, 1), 300.0))
    norm = net.BatchNormalization(conv, np.ones(4), *[np.zeros(4)] * 3)
    result, report = onnxrep.fuse(net.model(norm), verify=False)
    assert ops(result)["BatchNormalization"] == 1 and "float16" in report.unmerged[0].reason


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("stride", [1, 2])
def test_auto_pad(mode, stride):
    net = Net()
    branches = [net.conv(net.x, kernel=k, auto_pad=mode, strides=[stride] * 2) for k in (4, 3, 1)]
    assert ops(fused(net.model(net.Sum(*branches)))[0]) == {"Conv": 1}


@pytest.mark.parametrize(
    ("others", "kernel"),
    [
        (lambda net: [net.conv(net.x, kernel=(1, 3)), net.conv(net.x, kernel=(3, 1))], 3),
        (lambda net: [net.conv(net.x, dilations=[2, 2]), net.conv(net.x, dilations=[3, 3])], 7),
        (lambda net: [net.conv(net.x, group=4), net.conv(net.x, kernel=1, group=2)], 3),
        (lambda net: [net.AveragePool(net.x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)], 3),
        (lambda net: [net.conv(net.Pad(net.x, np.array([0, 0, 1, 1] * 2)), pads=[0] * 4)], 3),
        (lambda net: [net.x, net.Mul(net.normal(4, 1, 1), net.Sub(net.conv(net.x), net.norm(net.x)))], 3),
    ],
    ids=["asymmetric", "dilated", "groups", "pool", "pad", "token mixer"],
)
def test_families(others, kernel):
    net = Net()
    result, _ = fused(net.model(net.norm(net.Sum(net.conv(net.x, kernel=kernel), *others(net)))))
    assert ops(result) == {"Conv": 1} and only_conv(result)["kernel_shape"] == [kernel] * 2


def test_a_foreign_term_and_a_squeeze_excite_stay():
    net = Net()
    total = net.Add(net.Add(net.conv(net.x), net.Relu(net.x)), net.conv(net.x, kernel=1))
    gate = net.Sigmoid(net.conv(net.GlobalAveragePool(total), kernel=1))
    result, _ = fused(net.model(net.Mul(total, gate)))
    assert ops(result) == {"Conv": 2, "Relu": 1, "Add": 1, "GlobalAveragePool": 1, "Sigmoid": 1, "Mul": 1}


def test_channels_last_with_transposes_around_each_convolution():
    net = Net((1, 9, 10, 4))

    def branch(kernel):
        y = net.Transpose(net.conv(net.Transpose(net.x, perm=[0, 3, 1, 2]), kernel=kernel), perm=[0, 2, 3, 1])
        return net.Add(net.Mul(y, net.normal(4)), net.normal(4))

    result, _ = fused(net.model(net.Sum(branch(3), branch(1), net.Mul(net.x, net.normal(4)))))
    assert ops(result) == {"Conv": 1, "Transpose": 2}


def test_parallel_linear_branches():
    net = Net((3, 6))
    product = net.norm(net.MatMul(net.x, net.normal(6, 5)), 5)
    gemm = net.Gemm(net.x, net.normal(5, 6), net.normal(5), transB=1, alpha=0.5, beta=2.0)
    assert ops(fused(net.model(net.Add(product, gemm)))[0]) == {"Gemm": 1}


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda net: net.AveragePool(net.x, kernel_shape=[3, 3], pads=[1] * 4), "leaves its padding out"),
        (lambda net: net.conv(net.Pad(net.x, np.array([0, 0, 1, 1] * 2), mode="reflect"), pads=[0] * 4), "reflect"),
        (lambda net: net.conv(net.norm(net.x)), "border would change"),
        (lambda net: net.conv(net.x, dilations=[4, 4]), "cost more"),
        (lambda net: net.Conv(net.x, net.input("w", (4, 4, 1, 1))), "not constants"),
        (lambda net: net.Conv(net.x, net.DequantizeLinear(np.ones((4, 4, 1, 1), np.int8), 0.1)), "quantized"),
    ],
)
def test_refusals_leave_the_block_and_say_why(other, reason):
    net = Net()
    source = net.model(net.Add(net.conv(net.x), other(net)))
    result, report = fused(source)
    assert ops(result) == ops(source)
    assert any(reason in entry.reason for entry in report.unmerged)


def test_branches_that_only_agree_at_some_sizes_stay_apart_when_the_size_is_dynamic():
    def model(shape):
        net = Net(shape)
        return net.model(
            net.Add(net.conv(net.x, strides=[2, 2]), net.conv(net.x, 4, 4, 2, strides=[2, 2], pads=[0] * 4))
        )

    assert ops(fused(model((1, 4, 8, 8)))[0]) == {"Conv": 1}
    dynamic = model((1, 4, "h", "w"))
    assert ops(fused(dynamic, feed_for(dynamic, 8))[0])["Conv"] == 2


@pytest.mark.parametrize("group", [1, 2])
def test_norm_after_a_transposed_convolution(group):
    net = Net()
    y = net.ConvTranspose(net.x, net.normal(4, 6 // group, 3, 3), strides=[2, 2], group=group)
    assert ops(fused(net.model(net.norm(y, 6)))[0]) == {"ConvTranspose": 1}


def test_norm_after_a_concat_of_convolutions():
    net = Net()
    both = net.Concat(net.conv(net.Relu(net.x), 4, 2), net.conv(net.x, 4, 3), axis=1)
    assert ops(fused(net.model(net.norm(both, 5)))[0]) == {"Relu": 1, "Conv": 2, "Concat": 1}


@pytest.mark.parametrize(("pads", "norms"), [(0, 0), (1, 1)])
def test_norm_before_a_convolution_folds_unless_it_pads(pads, norms):
    net = Net()
    assert ops(fused(net.model(net.conv(net.norm(net.x), pads=[pads] * 4)))[0])["BatchNormalization"] == norms


def test_a_shared_weight_is_not_changed_under_its_other_reader():
    net = Net()
    weight = net.constant(net.normal(4, 4, 1, 1))
    result, _ = fused(net.model(net.Conv(net.Relu(net.norm(net.Conv(net.x, weight))), weight)))
    assert ops(result) == {"Conv": 2, "Relu": 1}


def test_depthwise_then_pointwise_stay_two():
    net = Net((1, 16, 8, 8))
    assert ops(fused(net.model(net.conv(net.conv(net.x, 16, 16, group=16), 16, 16, 1)))[0]) == {"Conv": 2}


def filled_by_mask(net, y, fill):
    mask = np.pad(np.zeros((1, 1, 9, 10), bool), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=True)
    return net.Where(mask, fill, net.Pad(y, np.array([0, 0, 1, 1] * 2)))


def filled_by_concat(net, y, fill):
    for axis in (2, 3):
        line = net.Slice(y, np.array([0]), np.array([1]), np.array([axis]))
        edge = net.Expand(fill, net.Shape(line))
        y = net.Concat(edge, y, edge, axis=axis)
    return y


@pytest.mark.parametrize(
    ("filled", "shape"),
    [(filled_by_mask, (1, 4, 9, 10)), (filled_by_concat, (1, 4, 9, 10)), (filled_by_concat, ("n", 4, "h", "w"))],
)
@pytest.mark.parametrize(("offset", "convs"), [(0, 1), (0.01, 2)])
def test_a_border_composes_only_if_it_is_the_bias(filled, shape, offset, convs):
    net = Net(shape)
    bias = net.normal(8)
    border = filled(net, net.Conv(net.x, net.normal(8, 4, 1, 1), bias), bias.reshape(1, 8, 1, 1) + offset)
    result, _ = fused(net.model(net.conv(border, 8, 4, pads=[0] * 4)))
    assert ops(result)["Conv"] == convs and (convs == 2 or len(result.graph.node) == 1)


@pytest.mark.parametrize("shape", [(1, 3, 8, 12), ("n", 3, "h", "w")])
def test_focus_becomes_one_convolution(shape):
    net = Net(shape)
    axes, ends, steps = np.array([2, 3]), np.array([2**62] * 2), np.array([2, 2])
    parts = [net.Slice(net.x, np.array(start), ends, axes, steps) for start in ((0, 0), (1, 0), (0, 1), (1, 1))]
    source = net.model(net.conv(net.Concat(*parts, axis=1), 12, 8))
    result, _ = fused(source, feed_for(source, 6))
    assert ops(result) == {"Conv": 1}
    assert (only_conv(result)["kernel_shape"], only_conv(result)["strides"]) == ([6, 6], [2, 2])


@pytest.mark.parametrize(("pads", "nodes"), [(0, {"Conv": 1}), (1, {"Add": 1, "Conv": 1})])
def test_preprocessing_folds_once(pads, nodes):
    net = Net((1, 3, 8, 8))
    source = net.model(net.conv(net.x, 3, 4, pads=[pads] * 4))
    steps = {"mean": [120, 110, 100], "std": [58, 57, 60], "swap_rb": True}
    result, _ = onnxrep.fuse(source, **steps)
    assert ops(result) == nodes
    pixels = net.rng.uniform(0, 255, (1, 3, 8, 8)).astype(np.float32)
    mean, std = (np.float32(steps[key]).reshape(3, 1, 1) for key in ("mean", "std"))
    expected = run(source, {"x": (pixels[:, ::-1] - mean) / std})[0]
    np.testing.assert_allclose(run(result, {"x": pixels})[0], expected, atol=1e-4)
    assert onnxrep.fuse(result, **steps).model == result
    assert onnxrep.verify(source, result).passed
    with pytest.raises(onnxrep.OnnxrepError, match="other preprocessing"):
        onnxrep.fuse(result, std=255)
