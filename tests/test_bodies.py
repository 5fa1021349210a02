"""Rules inside If, Loop and Scan, and in local functions."""

import numpy as np
from graphs import Net, feed_for, fused, ops
from onnx import TensorProto, helper

SHAPE = (1, 4, 6, 6)


def body(build, prefix, inputs=()):
    inner = Net(None, prefix=prefix)
    for each in inputs:
        inner.input(*each)
    graph = inner.graph(*build(inner))
    for info in graph.output:
        info.type.tensor_type.elem_type = TensorProto.BOOL if "identity" in info.name else TensorProto.FLOAT
    return graph


def inner_ops(model):
    graphs = [attribute.g for node in model.graph.node for attribute in node.attribute if attribute.HasField("g")]
    return sorted([node.op_type for node in graph.node] for graph in graphs)


def test_if_merges_inside_and_keeps_what_it_reads_from_outside():
    net = Net(SHAPE)
    conv, weight = net.conv(net.x), net.constant(net.normal(4, 4, 1, 1))
    choice = net.If(
        net.input("flag", (), bool),
        then_branch=body(lambda b: [b.Add(b.repvgg(conv), b.Conv(conv, weight))], "then_"),
        else_branch=body(lambda b: [b.norm(conv)], "else_"),
    )
    source = net.model(choice, net.norm(conv))
    for flag in (True, False):
        result, _ = fused(source, feed_for(source) | {"flag": np.array(flag)})
    assert inner_ops(result) == [["BatchNormalization"], ["Conv"]]
    assert ops(result) == {"Conv": 1, "If": 1, "BatchNormalization": 1}


def test_loop():
    net = Net(SHAPE)
    inputs = [("turn", (), np.int64), ("go", (), bool), ("state", SHAPE)]
    turn = body(lambda b: [b.Identity("go"), b.Tanh(b.repvgg("state"))], "loop_", inputs)
    result, _ = fused(net.model(net.Loop(np.array(3), np.array(True), net.x, body=turn)))
    assert [op for op in inner_ops(result)[0] if op != "Identity"] == ["Conv", "Tanh"]


def test_scan():
    net = Net((3, *SHAPE))
    each = body(lambda b: [b.repvgg("frame")], "scan_", [("frame", SHAPE)])
    assert inner_ops(fused(net.model(net.Scan(net.x, body=each, num_scan_inputs=1)))[0]) == [["Conv"]]


def with_function(takes_weights):
    inner, net = Net(SHAPE, prefix="f_"), Net(SHAPE)
    end = inner.Relu(inner.repvgg(inner.x))
    names = [weight.name for weight in inner.weights] if takes_weights else []
    constants = [] if takes_weights else [helper.make_node("Constant", [], [w.name], value=w) for w in inner.weights]
    net.weights += inner.weights if takes_weights else []
    source = net.model(net.Block(net.Block(net.x, *names, domain="local"), *names, domain="local"), ir_version=8)
    nodes = constants + inner.nodes
    source.functions.append(helper.make_function("local", "Block", ["x", *names], [end], nodes, source.opset_import))
    return source


def test_a_function_with_its_own_weights_is_merged_in_place():
    result, _ = fused(with_function(takes_weights=False))
    assert ops(result) == {"Block": 2}
    assert [node.op_type for node in result.functions[0].node if node.op_type != "Constant"] == ["Conv", "Relu"]


def test_a_function_that_takes_its_weights_is_inlined():
    result, report = fused(with_function(takes_weights=True))
    assert ops(result) == {"Conv": 2, "Relu": 2} and "Inlined 1" in report.notes[0]
