import numpy as np
import pytest
from graphs import Net, fused, ops

import onnxrep

TWICE = np.array([1.0, 1, 2, 2])


def neck(net, enlarged, readers=1, kernel=1):
    both = net.Concat(net.input("skip", (1, 8, 8, 12)), enlarged, axis=1)
    return [net.Relu(net.norm(net.conv(both, 40, 16, kernel), 16)) for _ in range(readers)]


@pytest.mark.parametrize(
    ("opset", "resize"),
    [
        (9, lambda net: net.Upsample(net.x, TWICE)),
        (10, lambda net: net.Resize(net.x, TWICE)),
        (13, lambda net: net.Resize(net.x, "", TWICE, coordinate_transformation_mode="align_corners")),
        (13, lambda net: net.Resize(net.x, "", "", np.array([1, 32, 8, 12]))),
        (18, lambda net: net.Resize(net.x, "", "", np.array([8, 12]), axes=[2, 3])),
    ],
)
@pytest.mark.parametrize("readers", [1, 2])
def test_the_enlarged_part_is_convolved_while_it_is_small(opset, resize, readers):
    net = Net((1, 32, 4, 6), opset)
    result, report = fused(net.model(*neck(net, resize(net), readers)))
    assert (ops(result)["Conv"], ops(result)["Concat"], ops(result)["BatchNormalization"]) == (readers + 1, 0, 0)
    assert report.after.macs == readers * 16 * (32 * 24 + 8 * 96)
    assert onnxrep.fuse(result).model == result


def test_without_a_concat_the_two_change_places():
    net = Net(("n", 8, "h", "w"))
    result, _ = fused(net.model(net.conv(net.Resize(net.x, "", TWICE), 8, 4, 1)))
    assert [node.op_type for node in result.graph.node] == ["Conv", "Resize"]


@pytest.mark.parametrize("case", ["3x3", "linear", "output", "channels"])
def test_where_it_must_not_fire(case):
    net = Net((1, 16 if case == "channels" else 32, 4, 6))
    scales = TWICE * [1, 1 + (case == "channels"), 1, 1]
    enlarged = net.Resize(net.x, "", scales, mode="linear" if case == "linear" else "nearest")
    outputs = neck(net, enlarged, kernel=3 if case == "3x3" else 1) + [enlarged] * (case == "output")
    assert "convolve-before-resize" not in fused(net.model(*outputs))[1].rewrites
