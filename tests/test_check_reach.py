"""The check beyond inputs of 0 to 1, its reference, and what follows a failure."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from graphs import Net, assert_same, fused, ops
from onnx import helper

import onnxrep
from onnxrep import passes
from onnxrep.graph import load, snapshot
from onnxrep.runtime.runner import Runner


def branching(condition, otherwise):
    net = Net()
    y, bodies = net.conv(net.x), {}
    for side, op in (("then_branch", "Relu"), ("else_branch", otherwise)):
        info = helper.make_tensor_value_info(side, 1, None)
        bodies[side] = helper.make_graph([helper.make_node(op, [y], [side])], side, [], [info])
    return net.model(net.If(condition(net), **bodies))


CONDITIONS = {
    "flag": lambda n: n.input("flag", (), bool),
    "not flag": lambda n: n.Not(n.input("flag", (1,), bool)),
    "zero": lambda n: n.Greater(n.input("step", (), np.int64), np.array(0)),
    "mode": lambda n: n.Not(n.Equal(n.input("mode", (), np.int64), np.array(7))),
    "bright": lambda n: n.Less(n.ReduceMean(n.x, keepdims=0), 100.0),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_both_branches_are_reached(name):
    model = branching(CONDITIONS[name], "Tanh")
    same = onnxrep.verify(model, model)
    assert same.passed and not same.unexercised
    assert not onnxrep.verify(model, branching(CONDITIONS[name], "Sigmoid")).passed


def test_a_branch_that_nothing_reaches_is_reported(cli):
    model = branching(lambda n: n.Less(n.ReduceMax(n.Sigmoid(n.x), keepdims=0), 2.0), "Tanh")
    assert any("else branch" in each for each in onnxrep.verify(model, model).unexercised)
    assert "No input reached" in cli("verify", model, model).out


def ending(finish, setting, shape=(1, 4, 9, 10)):
    net = Net(shape)
    return net.model(finish(net, setting))


@pytest.mark.parametrize(
    ("finish", "one", "other", "shape"),
    [
        (lambda n, top: n.Clip(n.conv(n.x), 0.0, top), 6.0, 1e30, (1, 4, 9, 10)),
        (lambda n, top: n.Min(n.conv(n.x), top), 1000.0, 1100.0, (1, 4, 9, 10)),
        (lambda n, top: n.Clip(n.Sqrt(n.x), 0.0, top), 6.0, 7.0, (1, 4, 9, 10)),
        (lambda n, guard: n.Log(n.Add(n.Sub(1.0, n.Sigmoid(n.conv(n.x))), guard)), 1e-8, 0.0, (1, 4, 9, 10)),
        (lambda n, prior: n.Softmax(n.Add(n.Mul(n.Sub(1.0, n.x), -1e9), prior)), [3.0, 0, -3], [0.0, 0, 0], (1, 3)),
    ],
)
def test_bounds_saturation_and_masks_are_reached(finish, one, other, shape):
    assert onnxrep.verify(ending(finish, one, shape), ending(finish, one, shape)).passed
    assert not onnxrep.verify(ending(finish, one, shape), ending(finish, other, shape)).passed


def test_a_pass_that_drops_a_far_bound_is_caught():
    @onnxrep.rule("Clip")
    def drop_the_top(node, new):
        return new.op("Relu", node.inputs[0])

    with pytest.raises(onnxrep.Mismatch, match="drop-the-top.*on inputs from"):
        onnxrep.fuse(ending(lambda n, top: n.Clip(n.conv(n.x), 0.0, top), 500.0), passes=[drop_the_top])


def test_given_data_is_not_varied():
    model, x = ending(lambda n, top: n.Clip(n.x, 0.0, top), 6.0), np.ones((1, 4, 9, 10))
    outcome = onnxrep.verify(model, ending(lambda n, top: n.Clip(n.x, 0.0, top), 7.0), input_data={"x": x})
    assert outcome.passed and any("above 6" in each for each in outcome.unexercised)


def test_an_integer_divisor_is_never_zero():
    net = Net((4,), dtype=np.int64)
    model = net.model(net.Div(net.x, net.input("by", (4,))))
    assert onnxrep.verify(model, model).passed


def test_a_step_is_not_varied():
    net = Net((1, 64, 1), opset=17)
    model = net.model(net.STFT(net.x, net.input("step", (), np.int64), "", np.array(16)))
    assert onnxrep.verify(model, model).passed


def test_a_fault_in_the_loader_is_a_mismatch(monkeypatch):
    net = Net()
    model = net.model(net.LeakyRelu(net.conv(net.x), alpha=0.2))

    def forgetful(proto, node):
        fill(proto, node)
        del proto.attribute[node.op != "LeakyRelu" and 99 :]

    from onnxrep.graph.save import _fill_node as fill

    monkeypatch.setattr("onnxrep.graph.save._fill_node", forgetful)
    with pytest.raises(onnxrep.Mismatch):
        onnxrep.fuse(model)


def spoiled_at(monkeypatch, is_spoiled):
    """Makes the built-in merge wrong at some tensors."""

    def rewrite(node, new):
        merged = passes.merge_branches.rewrite(node, new)
        return new.op("Mul", merged, np.array(1.01)) if merged and is_spoiled(node.output.name) else merged

    faulty = replace(passes.merge_branches, rewrite=rewrite)
    listed = tuple(faulty if each is passes.merge_branches else each for each in passes.DEFAULT)
    monkeypatch.setattr("onnxrep.stages.merge.DEFAULT", listed)


def stack_of_blocks(count):
    net, ends = Net(), []
    for _ in range(count):
        ends.append(net.repvgg(net.Relu(ends[-1]) if ends else net.x))
    return net.model(ends[-1]), ends


@pytest.mark.parametrize("options", [{}, {"target": "nnie", "input_shapes": {"x": [1, 4, 9, 10]}}])
def test_a_faulty_built_in_rewrite_is_left_out_and_the_rest_is_kept(monkeypatch, options):
    source, ends = stack_of_blocks(5)
    spoiled_at(monkeypatch, lambda name: name == ends[2])
    result, report = fused(source, left_out=True, **options)
    assert report.check.passed and report.rewrites["merge-branches"] == 4 and ops(result)["Conv"] == 6
    (warning,) = report.warnings
    assert f"Left out merge-branches at {ends[2]!r}" in warning
    assert any("failed the check" in each.reason for each in report.unmerged)


def test_a_pass_that_always_fails_is_left_out_whole(monkeypatch):
    source, _ = stack_of_blocks(8)
    spoiled_at(monkeypatch, lambda name: True)
    result, report = onnxrep.fuse(source)
    assert_same(source, result)
    assert "fold-norms" in report.rewrites and "merge-branches everywhere" in report.warnings[0]


def test_the_search_for_a_size_stays_small_with_three_dynamic_axes(monkeypatch):
    net = Net((1, 4, "t", "h", "w"))
    source, sizes, call = (
        net.model(net.Reshape(net.repvgg(net.x, rank=3), np.array([4 * 5 * 7 * 11]))),
        [],
        Runner.__call__,
    )
    monkeypatch.setattr(Runner, "__call__", lambda self, feed: (sizes.append(feed["x"].nbytes), call(self, feed))[1])
    with pytest.raises(onnxrep.CannotCheck, match="--test-input-shape"):
        onnxrep.fuse(source)
    assert max(sizes) <= 128 << 20


def test_mapped_weights_are_deleted_only_after_their_session_is_gone(monkeypatch):
    import shutil
    import weakref

    net = Net((1, 512, 3, 3))
    runner = Runner(snapshot(load(net.model(net.conv(net.x, 512, 512)))))
    session, remove, seen = weakref.ref(runner.session), shutil.rmtree, []
    monkeypatch.setattr(shutil, "rmtree", lambda path, **more: (seen.append(session()), remove(path, **more)))
    del runner
    gc.collect()
    assert seen == [None]


def test_a_dropout_that_is_on_is_checked_around():
    net = Net()
    dropped = net.Dropout(net.Relu(net.repvgg(net.x)), np.float32(0.5), np.array(True))
    result, report = onnxrep.fuse(net.model(net.repvgg(dropped)))
    assert ops(result) == {"Conv": 2, "Relu": 1, "Dropout": 1} and report.check.passed and not report.warnings


@pytest.mark.parametrize("fault", ["weight", "border"])
def test_a_large_inner_tensor_is_sampled_where_a_fault_would_show(fault):
    @onnxrep.rule("Conv")
    def spoil(node, new):
        if node.made_by:
            return None
        if fault == "border":
            padded = new.op("Pad", node.inputs[0], np.array([0, 0, 0, 0, 0, 0, 1, 0]), mode="edge")
            return new.op("Conv", padded, *node.inputs[1:], pads=[1, 1, 0, 1])
        return new.like(node, node.inputs[0], node.inputs[1].value * np.array([1, 1, 1.01, 1]).reshape(4, 1, 1, 1))

    net = Net((1, 4, 200, 300))
    with pytest.raises(onnxrep.Mismatch, match="spoil"):
        onnxrep.fuse(net.model(net.Max(net.conv(net.x), 1e4)), passes=[spoil])
