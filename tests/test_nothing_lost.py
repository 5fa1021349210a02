"""What a file says besides its arithmetic: defaults, annotations, sparse weights, and Dropout that is meant."""

import numpy as np
import onnx
import pytest
from graphs import Net, assert_same, feed_for, fused, ops, run
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import onnxrep
from onnxrep.graph.functions import inline_all

OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]


def node(op, x, y, refers=None, **attrs):
    made = helper.make_node(op, [x], [y], domain="" if op == "LeakyRelu" else "local", **attrs)
    for name, to in (refers or {}).items():
        made.attribute.add(name=name, ref_attr_name=to, type=AttributeProto.FLOAT)
    return made


def function(name, nodes, attributes=(), **defaults):
    protos = [helper.make_attribute(key, value) for key, value in defaults.items()]
    return helper.make_function("local", name, ["a"], ["b"], nodes, OPSETS, attributes, protos)


def in_a_branch(call):
    body = helper.make_graph([call], "body", [], [helper.make_tensor_value_info(call.output[0], 1, [1])])
    flag = helper.make_node("Constant", [], ["flag"], value=numpy_helper.from_array(np.array(True)))
    return [flag, helper.make_node("If", ["flag"], ["b"], then_branch=body, else_branch=body)]


@pytest.mark.parametrize(
    ("calls", "slope"),
    [
        ([node("Leaky", "a", "b")], 0.2),
        ([node("Leaky", "a", "b", slope=0.5)], 0.5),
        ([node("Plain", "a", "b")], 0.2),
        ([node("PassesOn", "a", "b")], 0.2),
        ([node("Overrides", "a", "b")], 0.3),
        ([node("PassesOn", "a", "t", given=0.5), node("PassesOn", "t", "b")], 0.1),
        (in_a_branch(node("Leaky", "a", "t")), 0.2),
        ([node("Branches", "a", "b")], 0.4),
    ],
)
def test_inlining_keeps_default_attributes(calls, slope):
    functions = [
        function("Leaky", [node("LeakyRelu", "a", "b", {"alpha": "slope"})], slope=0.2),
        function("Plain", [node("Leaky", "a", "b")]),
        function("PassesOn", [node("Leaky", "a", "b", {"slope": "given"})], ["given"]),
        function("Overrides", [node("Leaky", "a", "b", {"slope": "given"})], given=0.3),
        function("Branches", in_a_branch(node("Leaky", "a", "t", {"slope": "given"})), given=0.4),
    ]
    graph = helper.make_graph(calls, "g", *([helper.make_tensor_value_info(name, 1, [1])] for name in "ab"))
    source = helper.make_model(graph, opset_imports=OPSETS, functions=functions, ir_version=10)
    before = source.SerializeToString()
    result = inline_all(source)
    assert not result.functions and source.SerializeToString() == before
    assert run(result, {"a": np.float32([-1])})[0] == pytest.approx(-slope)


@pytest.mark.parametrize("with_norm", [False, True])
def test_dropout_that_is_on_in_an_inference_export_stays(with_norm):
    net = Net()
    y = net.norm(net.conv(net.x)) if with_norm else net.conv(net.x)
    source = net.model(net.Dropout(y, 0.5, np.array(True)))
    result, report = onnxrep.fuse(source, verify=False)
    assert ops(result) == {"Conv": 1, "Dropout": 1} and any("switched on" in note for note in report.notes)
    assert 0.3 < (run(result)[0] == 0).mean() < 0.7


def test_dropout_of_ratio_zero_goes():
    net = Net()
    assert ops(fused(net.model(net.Dropout(net.conv(net.x), 0.0, np.array(True))))[0]) == {"Conv": 1}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("block", [lambda n: n.norm(n.conv(n.x)), lambda n: n.repvgg(n.x)])
def test_a_folded_node_keeps_its_annotations(block, named):
    net = Net()
    source = net.model(block(net), ir_version=10)
    for each in source.graph.node:
        each.doc_string, each.name = f"a {each.op_type}", each.name * named
        each.metadata_props.add(key="kind", value=each.op_type)
    (conv,) = fused(source)[0].graph.node
    assert (conv.doc_string, [(p.key, p.value) for p in conv.metadata_props]) == ("a Conv", [("kind", "Conv")])


@pytest.mark.parametrize("how", ["external", "input"])
def test_sparse_weights_are_carried_over(how, tmp_path):
    net = Net()
    source = net.model(net.Mul(net.norm(net.conv(net.x)), "sparse"))
    values, indices = numpy_helper.from_array(np.float32([2, 3]), "sparse"), numpy_helper.from_array(np.array([1, 7]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [10]))
    feed, saved = feed_for(source), onnx.ModelProto.FromString(source.SerializeToString())
    if how == "input":
        saved.graph.input.append(helper.make_tensor_value_info("sparse", TensorProto.FLOAT, [10]))
    else:
        stored = saved.graph.sparse_initializer[0].values
        (tmp_path / "values").write_bytes(stored.raw_data)
        onnx.external_data_helper.set_external_data(stored, "values")
        stored.ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(saved.SerializeToString())
    result, _ = onnxrep.fuse(tmp_path / "m.onnx")
    assert ops(result) == {"Conv": 1, "Mul": 1} and [info.name for info in result.graph.input] == ["x"]
    assert_same(source, result, feed)
