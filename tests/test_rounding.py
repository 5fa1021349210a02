"""Merges that are exact in real numbers, but would round away what the source keeps. The check is off."""

import numpy as np
import pytest
from graphs import Net, assert_same, ops, run
from test_merge import filled_by_mask

import onnxrep

MASK = np.resize([1.0, 1, 1, 1, 1, 1, 0], (1, 4, 4, 4))
ONES, PRIOR = np.ones((1, 4, 4, 4)), np.reshape([3.0, 0.5, -3, 1], (4, 1, 1))
EYE = np.eye(4).reshape(4, 4, 1, 1)


def assert_elements_same(source, x, rtol=1e-4, **options):
    result, report = onnxrep.fuse(source, verify=False, **options)
    np.testing.assert_allclose(run(result, {"x": x})[0], run(source, {"x": x})[0], rtol=rtol, atol=0)
    return result, report


def twins(n):
    weight = n.constant(n.normal(4, 4, 1, 1))
    return n.Sub(n.Conv(n.x, weight), n.Conv(n.Abs(n.x), weight))


def halves(n, total=1.0):
    return n.Add(*(n.Conv(n.x, EYE * total / 2) for _ in range(2)))


def cross(n, x):
    """Merged, the corners of the kernel are zero."""
    return n.Sum(*(n.Conv(x, np.ones((1, 4, *k)), auto_pad="SAME_UPPER") for k in [(1, 3), (3, 1)] * 2))


def dwarfed(n):
    return n.BatchNormalization(n.x, np.full(4, 0.7), np.zeros(4), np.full(4, 1e6), np.ones(4))


def flat(n, x):
    return n.MatMul(n.Flatten(x), np.abs(n.normal(64, 3)))


KEPT = {
    "guard": (lambda n: n.Add(n.Sub(1.0, n.x), 1e-8), MASK),
    "guard that is only blurred": (lambda n: n.Add(n.Sub(1.0, n.x), 1e-5), MASK),
    "guard after a scale": (lambda n: n.Add(n.Mul(n.Sub(0.3, n.x), 7.0), 1e-8), 0.3 * MASK),
    "guard after pixels": (lambda n: n.Add(n.Sub(1.0, n.Div(n.x, 255.0)), 1e-8), 255 * MASK),
    "guard after a count": (lambda n: n.Add(n.Sub(4.0, n.Conv(n.x, np.ones((4, 4, 1, 1)))), 1e-8), ONES),
    "guard after a pool": (lambda n: n.Add(n.Sub(1.0, n.AveragePool(n.x, kernel_shape=[2, 2])), 1e-8), ONES),
    "guard after a difference": (lambda n: n.Add(twins(n), 1e-8), MASK),
    "guard beside branches": (lambda n: n.Add(n.Sub(halves(n), n.Abs(n.x)), 1e-8), MASK),
    "guard after branches": (lambda n: n.Add(n.Sub(n.Sub(2.0, n.Conv(n.x, EYE)), n.x), 1e-8), MASK),
    "branches after a difference": (lambda n: n.Add(n.Sub(n.Relu(n.x), n.Abs(n.x)), halves(n, 1e-9)), MASK),
    "prior": (lambda n: n.Add(n.Mul(n.Sub(1.0, n.x), -1e9), PRIOR), MASK),
    "prior after a product": (lambda n: n.Add(n.Sub(n.Mul(n.x, 1e9), 1e9), PRIOR), MASK),
    "prior after a Conv": (lambda n: n.Add(n.Mul(n.Sub(1.0, n.Conv(n.x, EYE)), -1e9), PRIOR), MASK),
    "prior after a MatMul": (lambda n: n.Add(n.Mul(n.Sub(1.0, n.MatMul(n.x, np.eye(4))), -1e9), PRIOR.ravel()), MASK),
    "prior after a Gemm": (lambda n: n.Add(n.Gemm(n.Flatten(n.x), 1e9 * np.eye(64), -1e9), n.normal(64)), MASK),
    "prior after a ConvTranspose": (lambda n: n.Add(n.ConvTranspose(n.x, 1e9 * EYE, np.full(4, -1e9)), PRIOR), MASK),
    "prior as a branch": (lambda n: n.Add(n.Mul(n.Sub(1.0, n.x), -1e9), n.Mul(n.x, PRIOR)), MASK),
    "prior in a nest": (lambda n: n.Add(n.Sub(n.Mul(n.x, 1e9), 1e9), n.Mul(n.x, PRIOR)), MASK),
    "prior after a mask for each channel": (
        lambda n: n.Add(n.Sub(n.Mul(n.x, 9.9 * PRIOR), 9.9 * PRIOR), PRIOR / 1e6),
        MASK,
    ),
    "prior beside two masks": (lambda n: n.Sum(n.Sub(n.x, 1.0), n.Sub(n.x, 1.0), n.Mul(n.x, 1e-8)), MASK),
    "mask before a layer": (lambda n: n.conv(n.Mul(n.Sub(1.0, n.x), -1e9), kernel=1), ONES),
    "mask before a Flatten": (lambda n: flat(n, n.Sub(1.0, n.x)), ONES),
    "offset": (lambda n: n.Mul(n.Mul(n.Sub(n.x, 1e6), 0.3), 0.7), 1e6 + MASK),
    "offset before a layer": (lambda n: n.Conv(n.Sub(n.x, 1e6), np.abs(n.normal(4, 4, 1, 1))), 1e6 + MASK),
    "offset before a Flatten": (lambda n: flat(n, n.Sub(n.x, 1e6)), 1e6 + MASK),
    "rounding on purpose": (lambda n: n.Sub(n.Add(n.x, 1.5 * 2**23), 1.5 * 2**23), 2.3 * MASK),
    "underflow": (lambda n: n.Mul(n.Mul(n.x, 1e-30), 1e-30), 1e30 * MASK),
    "underflow in one channel": (lambda n: n.Mul(n.Mul(n.x, 1e-30), 10.0 ** (PRIOR * 10)), 1e30 * MASK),
    "underflow of a thin kernel": (lambda n: n.Mul(n.Conv(n.x, np.full((1, 4, 1, 1), 1e-30)), 1e-30), 1e30 * MASK),
    "overflow": (lambda n: n.Mul(n.Mul(n.x, 1e30), 1e30), 1e-30 * MASK),
    "infinity": (lambda n: cross(n, n.Log(n.x)), MASK),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_the_source_keeps_is_kept(name):
    build, x = KEPT[name]
    n = Net(x.shape)
    assert_elements_same(n.model(build(n)), np.float32(x))


def test_the_report_says_why():
    n = Net(MASK.shape)
    _, report = assert_elements_same(n.model(KEPT["guard"][0](n)), np.float32(MASK))
    assert "round away" in report.unmerged[0].reason


@pytest.mark.parametrize("guard", [1e-4, 1e-3, 0.01])
def test_fp16_keeps_larger_guards(guard):
    n = Net(MASK.shape, dtype=np.float16)
    assert_elements_same(n.model(n.Add(n.Sub(1.0, n.x), guard)), np.float16(MASK), rtol=1e-3)


def test_fp16_does_not_overflow_between_two_steps():
    n = Net(dtype=np.float16)
    source = n.model(n.Mul(n.Mul(n.Sub(n.x, 100.0), 20.0), 20.0))
    assert [node.op_type for node in onnxrep.fuse(source, verify=False).model.graph.node] == ["Sub", "Mul"]


def test_a_norm_whose_mean_dwarfs_its_spread_stays():
    n = Net()
    result, report = onnxrep.fuse(n.model(n.conv(dwarfed(n), kernel=1)), verify=False)
    assert ops(result)["BatchNormalization"] == 1 and "spread" in report.unmerged[0].reason


def test_a_clip_still_bounds_infinity_on_a_target():
    n = Net(MASK.shape)
    assert_elements_same(n.model(n.Clip(n.Log(n.x), -100.0)), np.float32(MASK), target="nnie")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_dead_channels_and_biases_that_are_small_by_chance_still_merge(dtype):
    n = Net(dtype=dtype)
    weight, dead = n.normal(4, 4, 3, 3) / 6, np.array([1e-20, 1, 1, 1])
    conv = n.Conv(n.x, weight * dead.reshape(4, 1, 1, 1), np.array([0.5, 2, -1, 1]), pads=[1] * 4)
    norm = n.BatchNormalization(conv, np.ones(4), np.array([0.1, 1e-6, 0, 1]), np.array([0.5, 0, 0, 1]), dead)
    source = n.model(n.Add(norm, n.BatchNormalization(n.x, dead, np.ones(4), n.normal(4), np.ones(4))))
    result, _ = onnxrep.fuse(source, verify=False)
    assert ops(result) == {"Conv": 1}
    assert_same(source, result, tolerance=1e-2 if dtype == np.float16 else 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_spelled_out_norm_is_still_a_branch(dtype):
    n = Net((1, 256, 4, 4), dtype=dtype)
    mean, beta = n.normal(2, 256, 1, 1)
    norm = n.Add(n.Div(n.Sub(n.x, mean), n.rng.uniform(0.5, 2, mean.shape)), beta)
    assert ops(onnxrep.fuse(n.model(n.Add(n.conv(n.x, 256, 256), norm)), verify=False).model) == {"Conv": 1}


def test_one_channel_hides_no_shift_before_padding():
    n = Net(dtype=np.float16)
    beta, mean = (np.array([100.0, rest, rest, rest]) for rest in (0.5, 0))
    source = n.model(n.conv(n.BatchNormalization(n.x, np.ones(4), beta, mean, np.ones(4), epsilon=0.0)))
    assert ops(onnxrep.fuse(source, verify=False).model) == ops(source)


@pytest.mark.parametrize(("offset", "convs"), [(0, 1), (0.3, 2)])
def test_one_channel_hides_no_stored_border(offset, convs):
    n = Net(dtype=np.float16)
    bias = np.array([200.0, 0.3, 0.3, 0.3])
    y = filled_by_mask(n, n.Conv(n.x, n.normal(4, 4, 1, 1), bias), (bias + [0, offset, 0, 0]).reshape(1, 4, 1, 1))
    assert ops(onnxrep.fuse(n.model(n.conv(y, pads=[0] * 4)), verify=False).model)["Conv"] == convs
