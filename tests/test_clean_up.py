import numpy as np
import onnx
import pytest
from graphs import Net, assert_same, feed_for, fused, ops
from onnx import helper, numpy_helper

import onnxrep


def test_constant_nodes_identities_and_dead_ends_go():
    net = Net()
    weight = net.Identity(net.Constant(value=numpy_helper.from_array(np.float32(net.normal(4, 4, 1, 1)))))
    net.conv(net.x)
    result, _ = fused(net.model(net.Identity(net.norm(net.Conv(net.Identity(net.x), net.Mul(weight, 2.0))))))
    assert ops(result) == {"Conv": 1} and len(result.graph.initializer) == 2


@pytest.mark.parametrize("ir_version", [3, 7])
def test_weights_listed_as_inputs_are_frozen(ir_version):
    net = Net(opset=9)
    source = net.model(net.repvgg(net.x), ir_version=7)
    source.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in net.weights)
    source.ir_version = ir_version
    result, report = fused(source)
    assert ops(result) == {"Conv": 1} and any("Froze 14 weights" in note for note in report.notes)
    assert len(result.graph.input) == (3 if ir_version == 3 else 1)


@pytest.mark.parametrize(("batch", "left"), [(2, {"Expand"}), ("n", {"Shape", "Slice", "Concat", "Expand"})])
def test_only_static_shape_arithmetic_is_folded(batch, left):
    net = Net((batch, 4, 3, 3))
    first = net.Slice(net.Shape(net.x), np.array([0]), np.array([1]))
    result, _ = fused(net.model(net.Expand(net.x, net.Concat(first, np.array([1, 1, 1, 1]), axis=0))))
    assert set(ops(result)) == left


def test_a_stale_inner_shape_is_not_baked_in():
    net = Net((2, 4, 3, 3))
    y = net.Relu(net.x)
    source = onnx.shape_inference.infer_shapes(net.model(net.Reshape(net.x, net.Shape(y))))
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    result, _ = onnxrep.fuse(source)
    assert_same(source, result, feed_for(source, 5))


def test_a_large_expansion_is_not_stored():
    net = Net((1, 4, 300, 300))
    source = net.model(net.Max(net.x, net.Expand(net.normal(300), np.array([1, 4, 300, 300]))))
    result, _ = fused(source)
    assert result.ByteSize() <= source.ByteSize()


@pytest.mark.parametrize(("count", "left"), [(2, 0), (3, 3)])
def test_folding_may_add_a_megabyte_in_all_and_only_once(count, left):
    net = Net((1, 1, 300, 300))
    grids = [net.Expand(net.normal(300), np.array([1, 1, 300, 300])) for _ in range(count)]
    too_large = net.Expand(net.normal(300), np.array([4, 1, 300, 300]))
    source = net.model(net.Max(net.x, too_large, *grids))
    result, _ = fused(source)
    assert ops(result)["Expand"] == 1 + left and result.ByteSize() <= source.ByteSize() + 10**6
    assert onnxrep.fuse(result).model == result


def test_quantize_and_dequantize_stay():
    net = Net()
    weight = net.DequantizeLinear(net.QuantizeLinear(net.normal(4, 4, 1, 1), 0.1), 0.1)
    source = net.model(net.norm(net.Conv(net.x, weight)))
    assert ops(fused(source)[0]) == ops(source)


def test_training_mode_becomes_inference():
    def model(training):
        net = Net(opset=15)
        norm = net.norm(net.conv(net.x), **{"outputs": 3, "training_mode": 1} if training else {})
        return net.model(net.Dropout(norm[0], 0.5, np.array(True)) if training else norm)

    result, report = onnxrep.fuse(model(training=True))
    assert ops(result) == {"Conv": 1} and any("training mode" in note for note in report.notes)
    assert_same(model(training=False), result)


def test_batch_statistics_that_are_read_are_refused():
    net = Net(opset=15)
    y, mean, _ = net.norm(net.x, outputs=3, training_mode=1)
    with pytest.raises(onnxrep.OnnxrepError, match="read elsewhere"):
        onnxrep.fuse(net.model(y, mean))


def test_statistics_that_were_never_updated_are_warned_of():
    net = Net()
    norm = net.BatchNormalization(net.conv(net.x), np.ones(4), np.zeros(4), np.zeros(4), np.ones(4))
    assert "Re-estimate" in fused(net.model(norm))[1].warnings[0]


def test_interface_and_metadata_are_kept():
    net = Net(("batch", 4, "height", "width"))
    source = net.model(net.repvgg(net.x))
    source.doc_string, source.domain, source.model_version, source.graph.doc_string = "doc", "org.example", 3, "inner"
    helper.set_model_props(source, {"names": "{0: 'cat'}"})
    result, report = fused(source)
    assert len(report.check.input_shapes) == 2
    for model in (source, result):
        del model.graph.node[:], model.graph.initializer[:]
    assert result == source


def test_an_unknown_operator_passes_through():
    net = Net()
    source = net.model(net.repvgg(net.Mystery(net.repvgg(net.x), domain="org.example", knob=3), stride=2))
    with pytest.raises(onnxrep.CannotCheck, match="Mystery.*--no-verify"):
        onnxrep.fuse(source)
    result, _ = onnxrep.fuse(source, verify=False)
    assert ops(result) == {"Conv": 2, "Mystery": 1}
    assert result.graph.node[1] in source.graph.node


def test_outputs_and_input_shape():
    net = Net(("n", 4, "h", "w"))
    inner = net.Relu(net.repvgg(net.x))
    result, _ = onnxrep.fuse(net.model(net.conv(inner)), outputs=[inner], input_shapes={"x": [1, 4, 6, 5]})
    assert ops(result) == {"Conv": 1, "Relu": 1}
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [1, 4, 6, 5]
    assert_same(net.model(inner), result, feed_for(result))


def test_a_bias_that_takes_its_type_from_an_activation_is_constant():
    net = Net(opset=18)
    bias = net.Expand(net.CastLike(np.array(1), net.x), np.array([4]))
    assert ops(fused(net.model(net.norm(net.Conv(net.x, net.normal(4, 4, 1, 1), bias))))[0]) == {"Conv": 1}


@pytest.mark.parametrize(("shape", "left"), [([2, 5, 3], {"MatMul", "Add"}), ([0, 1, 3], {"Reshape"})])
def test_reshapes_around_a_folded_norm_become_one_or_none(shape, left):
    net = Net((2, 5, 4))
    y = net.norm(net.Flatten(net.MatMul(net.x, net.normal(4, 3)), axis=2), 3)
    assert set(ops(fused(net.model(net.Reshape(y, np.array(shape))))[0])) == left | {"MatMul", "Add"}


@pytest.mark.parametrize(
    "disputed",
    [
        lambda n: n.Resize(n.x, "", np.array([1, 1, 0.7, 0.7])),
        lambda n: n.LpPool(n.x, kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1),
        lambda n: n.MaxPool(n.x, kernel_shape=[2, 2], strides=[3, 3], pads=[1] * 4, ceil_mode=1, outputs=2)[0],
        lambda n: n.Slice(n.x, *np.array([[-1], [2**63 - 1], [2], [-1]])),
        lambda n: n.ConvTranspose(
            n.x, n.normal(4, 4, 4, 4), strides=[2, 2], auto_pad="SAME_UPPER", output_padding=[1, 1]
        ),
    ],
)
def test_a_size_that_onnx_infers_otherwise_than_it_runs_is_not_baked_in(disputed):
    net = Net((1, 4, 20, 20), opset=18)
    source = net.model(net.Shape(disputed(net)))
    assert_same(source, onnxrep.fuse(source, verify=False).model)


def test_the_default_domain_may_be_spelled_out():
    net = Net()
    source = net.model(net.repvgg(net.x))
    for node in source.graph.node:
        node.domain = "ai.onnx"
    assert ops(onnxrep.fuse(source).model) == {"Conv": 1}


def test_factors_join_into_anchors_that_a_second_product_reads():
    net = Net((1, 50, 2))
    anchors = net.constant(net.normal(1, 50, 2))
    result, _ = fused(net.model(net.Mul(net.Mul(net.x, 0.1), anchors), net.Mul(net.Exp(net.x), anchors)))
    assert ops(result) == {"Mul": 2, "Exp": 1}
