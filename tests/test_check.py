import numpy as np
import onnx
import pytest
from graphs import Net, fused, ops
from onnx import numpy_helper

import onnxrep


@onnxrep.rule("Conv")
def spoil(node, new):
    """A wrong rewrite that claims to be exact."""
    return None if node.made_by == "spoil" else new.like(node, node.inputs[0], node.inputs[1].value * np.float64(1.01))


def test_a_wrong_rewrite_is_named_and_nothing_is_written(tmp_path):
    net = Net()
    conv = net.conv(net.x)
    with pytest.raises(onnxrep.Mismatch, match=f"{conv}.*made by spoil") as caught:
        onnxrep.fuse_file(net.model(net.Relu(conv)), tmp_path / "out.onnx", passes=[spoil])
    assert not caught.value.report.check.passed and not list(tmp_path.iterdir())


def test_an_error_that_the_outputs_hide_is_found():
    net = Net()
    source = net.model(net.Max(net.conv(net.x), 1000.0))
    with pytest.raises(onnxrep.Mismatch):
        onnxrep.fuse(source, passes=[spoil])


def test_an_error_at_odd_sizes_alone_is_found():
    @onnxrep.rule("MaxPool")
    def round_up(node, new):
        return None if node.made_by else new.op("MaxPool", *node.inputs, **node.attrs, ceil_mode=1)

    net = Net((1, 4, "h", "w"))
    with pytest.raises(onnxrep.Mismatch, match="shape"):
        onnxrep.fuse(net.model(net.MaxPool(net.x, kernel_shape=[2, 2], strides=[2, 2])), passes=[round_up])


def test_nan_alone_never_passes():
    net = Net()
    source = net.model(net.repvgg(net.Log(net.Sub(net.x, 5.0))))
    with pytest.raises(onnxrep.CannotCheck, match="NaN"):
        onnxrep.fuse(source)
    assert onnxrep.fuse(source, input_data={"x": net.rng.uniform(6, 9, (1, 4, 9, 10))}).report.check.passed


def test_ties_in_top_k_do_not_fail_a_right_fusion():
    net = Net()
    first, second = net.normal(2, 4, 4, 1, 1)
    twins = net.Add(net.Conv(net.x, first), net.Conv(net.x, second)), net.Conv(net.x, first + second)
    chosen = net.TopK(net.Concat(*map(net.Flatten, twins), axis=1), np.array([200]), outputs=2)[1]
    result, report = onnxrep.fuse(net.model(chosen))
    assert ops(result)["Conv"] == 2 and report.check.passed and "held equal" in report.check.notes[0]


def test_an_integer_input_and_tiny_scores():
    net = Net()
    row = net.Gather(net.normal(2, 4, 1, 1), net.input("index", (1,), np.int64))
    assert onnxrep.fuse(net.model(net.Sigmoid(net.Sub(net.repvgg(net.Mul(net.x, row)), 15.0)))).report.check.passed


def test_a_model_that_takes_one_size_only():
    net = Net((1, 4, "h", "w"))
    source = net.model(net.Reshape(net.repvgg(net.x), np.array([4 * 5 * 7])))
    with pytest.raises(onnxrep.CannotCheck, match="--test-input-shape"):
        onnxrep.fuse(source)
    result, _ = fused(source, {"x": np.float32(net.normal(1, 4, 5, 7))}, test_input_shapes={"x": [1, 4, 5, 7]})
    assert result.graph.input == source.graph.input


def test_verify_judges_each_field_of_a_detector_on_its_own_scale():
    net = Net((1, 100, 5))
    first = net.model(net.Mul(net.x, np.array([640.0, 640, 640, 640, 0.001])))
    second = type(first).FromString(first.SerializeToString())
    assert onnxrep.verify(first, second).passed
    second.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([640, 640, 640, 640, 0.0011]), "w0"))
    assert not onnxrep.verify(first, second).passed


def warp(net, y):
    grid = net.Transpose(net.conv(y, cout=2), perm=[0, 2, 3, 1])
    return net.GridSample(net.normal(1, 1, 2000, 2000), net.Tanh(grid))


MAGNIFIERS = {
    "sine": lambda n, y: n.repvgg(n.Sin(n.Mul(n.Tanh(y), 1e4))),
    "depth": lambda n, y: n.Reciprocal(n.Add(n.Relu(y), 1e-6)),
    "root": lambda n, y: n.Pow(n.Clip(y, 0.0, 1.0), 0.1),
    "warp": warp,
}


@pytest.mark.parametrize("name", MAGNIFIERS)
def test_magnified_rounding_is_forgiven_and_hides_no_wrong_weight(name):
    net = Net((1, 4, 256, 256), opset=16)
    source = net.model(MAGNIFIERS[name](net, net.repvgg(net.x)))
    result, report = onnxrep.fuse(source)
    assert "BatchNormalization" not in ops(result) and not report.warnings
    assert onnxrep.verify(source, result).passed
    with pytest.raises(onnxrep.Mismatch, match="spoil"):
        onnxrep.fuse(source, passes=[spoil])
    assert not onnxrep.verify(source, onnxrep.fuse(source, passes=[spoil], verify=False).model).passed


def test_a_stated_tolerance_is_not_widened():
    net = Net()
    source = net.model(MAGNIFIERS["sine"](net, net.repvgg(net.x)))
    result, report = onnxrep.fuse(source)
    assert "magnifies rounding" in report.check.notes[0] and not onnxrep.verify(source, result, tolerance=1e-4).passed


def test_one_weight_that_is_off_by_a_hundredth_is_caught():
    net = Net((1, 4, 128, 128))
    source = net.model(MAGNIFIERS["depth"](net, net.conv(net.x)))
    other = type(source).FromString(source.SerializeToString())
    weight = numpy_helper.to_array(source.graph.initializer[0]).copy()
    weight.flat[np.abs(weight).argmax()] *= 1.01
    other.graph.initializer[0].CopyFrom(numpy_helper.from_array(weight, "w0"))
    assert not onnxrep.verify(source, other).passed


def test_a_result_too_new_for_onnxruntime_is_no_mismatch():
    net = Net((2, 4), opset=onnx.defs.onnx_opset_version())
    source = net.model(net.Mul(net.MatMul(net.x, net.normal(4, 3)), net.normal(3)))
    try:
        assert onnxrep.fuse(source, only=["compose-chains"]).report.check.passed
    except onnxrep.CannotCheck as error:
        assert "opset is too new" in str(error)


def test_an_ir_version_too_new_for_onnxruntime_is_checked_and_kept():
    net = Net()
    result, report = onnxrep.fuse(net.model(net.repvgg(net.x), ir_version=onnx.IR_VERSION + 5))
    assert report.check.passed and result.ir_version == onnx.IR_VERSION + 5


def judged(finish, setting):
    net = Net((1, 4, 8, 8))
    return net.model(finish(net, net.conv(net.x), setting))


@pytest.mark.parametrize(
    ("finish", "one", "other"),
    [
        (lambda n, y, axis: n.ArgMax(y, axis=axis, keepdims=0), 2, 3),
        (lambda n, y, bound: n.Greater(y, bound), 0.0, 0.3),
        (lambda n, y, alpha: n.ThresholdedRelu(y, alpha=alpha), 0.0, 0.5),
        (lambda n, y, scale: n.Add(y, n.RandomNormalLike(y, scale=scale)), 1.0, 2.0),
    ],
)
def test_verify_excuses_no_choice_that_is_made_differently(finish, one, other):
    assert onnxrep.verify(judged(finish, one), judged(finish, one)).passed
    assert not onnxrep.verify(judged(finish, one), judged(finish, other)).passed


def test_a_pass_that_moves_a_threshold_is_caught():
    @onnxrep.rule("Greater")
    def raise_it(node, new):
        return None if node.made_by else new.like(node, node.inputs[0], np.array(0.3))

    with pytest.raises(onnxrep.Mismatch, match="raise-it"):
        onnxrep.fuse(judged(lambda n, y, bound: n.Greater(y, bound), 0.0), passes=[raise_it])


def test_models_that_differ_only_on_negative_input_do_not_agree():
    first, second = Net(), Net()
    models = first.model(first.conv(first.Relu(first.x))), second.model(second.conv(second.Abs(second.x)))
    assert not onnxrep.verify(*models).passed


def test_a_model_that_is_undefined_on_negative_input_passes():
    net = Net()
    assert onnxrep.fuse(net.model(net.repvgg(net.Sqrt(net.x)))).report.check.passed


@pytest.mark.parametrize("shape", [("n", "c", "h", "w"), None])
def test_the_first_convolution_tells_the_channels(shape):
    net = Net(None)
    assert onnxrep.fuse(net.model(net.repvgg(net.input("x", shape)))).report.check.passed
