import numpy as np
import onnx
import pytest
from graphs import Net, assert_same, feed_for, ops
from lowering_cases import SIDES, ints

import onnxrep


def torch_group_norm(n):
    grouped = n.InstanceNormalization(n.Reshape(n.x, ints(0, 2, -1)), np.ones(2), np.zeros(2))
    return n.Add(n.Mul(n.Reshape(grouped, ints(1, 4, 9, 10)), n.normal(4, 1, 1)), n.normal(4, 1, 1))


def channels_last(n):
    y = n.LayerNormalization(n.Transpose(n.x, perm=[0, 2, 3, 1]), n.normal(4), n.normal(4), epsilon=1e-3)
    return n.Transpose(y, perm=[0, 3, 1, 2])


def instance(n):
    return n.InstanceNormalization(n.x, n.normal(4), n.normal(4))


NORMS = {
    "instance": (instance, {}),
    "instance of any size": (instance, {"shape": SIDES}),
    "instance wider than a kernel": (instance, {"shape": (2, 4, 3, 257)}),
    "group": (lambda n: n.GroupNormalization(n.x, n.normal(4), n.normal(4), num_groups=2), {"opset": 21}),
    "group from torch": (torch_group_norm, {}),
    "layer": (channels_last, {"opset": 17}),
    "layer of features": (lambda n: n.LayerNormalization(n.x, n.normal(6)), {"opset": 17, "shape": (3, 6)}),
    "sum of squares": (lambda n: n.ReduceSumSquare(n.x, axes=[1]), {}),
    "sum of magnitudes": (lambda n: n.ReduceL1(n.x, axes=[2, 3]), {}),
    "least": (lambda n: n.ReduceMin(n.x, axes=[1]), {}),
}


@pytest.mark.parametrize("name", NORMS)
def test_lowers_for_nnie_even_far_from_zero(name):
    n = Net(**NORMS[name][1])
    source = n.model(NORMS[name][0](n))
    result, report = onnxrep.fuse(source, target="nnie")
    onnx.checker.check_model(result, full_check=True)
    assert report.illegal == [] and "Transpose" not in ops(result)
    for offset in (0, 30):
        assert_same(source, result, {"x": feed_for(source)["x"] + offset}, 2e-4)


def test_two_sums_of_squares_are_not_one():
    n = Net()
    source = n.model(n.ReduceSumSquare(n.ReduceSumSquare(n.x, axes=[3], keepdims=0), axes=[2]))
    result, _ = onnxrep.fuse(source, target="nnie", allow_illegal=True, verify=False)
    assert_same(source, result)


@pytest.mark.parametrize(
    ("build", "net", "reason"),
    [
        (instance, {"dtype": np.float16}, "can overflow"),
        (lambda n: n.LayerNormalization(n.x, n.normal(9, 10), axis=2), {"opset": 17}, "more than the channels"),
    ],
)
def test_a_norm_that_does_not_lower_stays_whole(build, net, reason):
    n = Net(**net)
    source = n.model(build(n))
    result, report = onnxrep.fuse(source, target="nnie", allow_illegal=True)
    assert ops(result) == ops(source) and reason in report.illegal[0].reason
