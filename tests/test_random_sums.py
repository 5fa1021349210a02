"""Sums beyond plain convolutions: transposed branches, borders that repeat the input, a Mean, and why a sum stays."""

import numpy as np
import pytest
from graphs import Net, assert_same, fused, ops
from hypothesis import given, settings
from hypothesis import strategies as st
from test_random_regions import nested_sum, some_scaling

import onnxrep


def up(net, x, kernel, stride=2, group=1, rank=2, **attrs):
    kernel = [kernel] * rank if isinstance(kernel, int) else kernel
    attrs.setdefault("strides", [stride] * rank)
    return net.ConvTranspose(x, net.normal(4, 4 // group, *kernel), net.normal(4), group=group, **attrs)


def padded(net, x, width, mode, rank=2):
    pads = [0, 0, *[width] * rank] * 2
    return net.Pad(x, np.array(pads), mode=mode) if net.opset > 10 else net.Pad(x, pads=pads, mode=mode)


@given(st.data())
@settings(max_examples=80)
def test_transposed_branches_become_one(data):
    draw = data.draw
    rank, dynamic = draw(st.integers(1, 2)), draw(st.booleans())
    net = Net((1, 4, *[None if dynamic else 7] * rank))
    kernel, dilations, strides = ([draw(st.integers(1, most)) for _ in range(rank)] for most in (4, 2, 3))
    pads = [draw(st.integers(0, (k - 1) * d)) for _ in range(2) for k, d in zip(kernel, dilations)]
    extra = [draw(st.integers(0, stride - 1)) for stride in strides]
    shared = {"strides": strides, "dilations": dilations, "rank": rank}
    terms = [up(net, net.x, kernel, pads=pads, output_padding=extra, **shared)]
    for _ in range(draw(st.integers(1, 2))):
        cut = [draw(st.integers(0, pad // d)) for pad, d in zip(pads, dilations * 2)]
        cut[rank:] = [min(after, k - 1 - before) for k, before, after in zip(kernel, cut, cut[rank:])]
        inner = [k - before - after for k, before, after in zip(kernel, cut, cut[rank:])]
        own = [pad - taps * d for pad, taps, d in zip(pads, cut, dilations * 2)]
        traded = [draw(st.integers(0, min(pair))) for pair in zip(own[rank:], extra)]
        own[rank:], own_extra = np.subtract(own[rank:], traded).tolist(), np.subtract(extra, traded).tolist()
        x = net.conv(net.x, kernel=1, bias=False, rank=rank) if draw(st.booleans()) else net.x
        terms.append(
            up(net, x, inner, group=draw(st.sampled_from([1, 2, 4])), pads=own, output_padding=own_extra, **shared)
        )
    source = net.model(nested_sum(net, draw, [some_scaling(net, draw, term, 4, rank) for term in terms]))
    result, _ = fused(source, verify=False)
    assert ops(result) in ({"ConvTranspose": 1}, {"Conv": 1})
    if dynamic:
        assert_same(source, result, {"x": np.float32(net.normal(1, 4, *[8] * rank))})


@pytest.mark.parametrize("how", [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_shape": [18, 20]}])
def test_transposed_branches_with_implied_padding(how):
    net = Net()
    source = net.model(net.Add(up(net, net.x, 3, **how), up(net, net.x, 6, pads=[2] * 4)))
    assert ops(fused(source, verify=False)[0]) == {"ConvTranspose": 1}


def test_a_transposed_branch_of_stride_one_joins_plain_ones():
    net = Net()
    source = net.model(net.Sum(up(net, net.x, 3, 1, pads=[1] * 4), net.conv(net.x, kernel=1), net.x))
    assert ops(fused(source, verify=False)[0]) == {"Conv": 1}


@given(st.data())
@settings(max_examples=80)
def test_branches_with_one_repeating_border_become_one(data):
    draw = data.draw
    mode, rank = draw(st.sampled_from(["reflect", "edge", "wrap"])), draw(st.integers(1, 2))
    opset = 19 if mode == "wrap" else draw(st.sampled_from([9, 13]))
    net = Net((1, 4, *[draw(st.sampled_from([None, 6, 7])) for _ in range(rank)]), opset)
    window, terms = {"strides": [draw(st.integers(1, 2))] * rank, "pads": [0] * 2 * rank, "rank": rank}, []
    for width in [2, *draw(st.lists(st.integers(0, 2), min_size=1, max_size=2))]:
        x = net.norm(net.x) if draw(st.booleans()) else net.x  # a shift passes such a border
        x = net.conv(padded(net, x, width, mode, rank) if width else x, kernel=2 * width + 1, **window)
        terms.append(some_scaling(net, draw, x, 4, rank))
    result, _ = fused(net.model(nested_sum(net, draw, terms)), verify=False)
    assert ops(result) == {"Pad": 1, "Conv": 1}


@given(st.data())
@settings(max_examples=60)
def test_any_mixture_of_borders_keeps_its_values(data):
    net, terms = Net(opset=19), []
    for _ in range(2):
        x = net.x
        for mode in data.draw(st.lists(st.sampled_from(["reflect", "edge", "wrap", "constant", None]), max_size=2)):
            x = net.conv(padded(net, x, 1, mode), pads=[0] * 4) if mode else net.conv(x, kernel=1)
        terms.append(x)
    fused(net.model(net.Add(*terms)), verify=False)


@given(st.data())
@settings(max_examples=40)
def test_means_of_branches_become_one_convolution(data):
    net = Net()
    kernels = [3, *data.draw(st.lists(st.sampled_from([0, 1, 3]), min_size=1, max_size=4))]
    terms = [some_scaling(net, data.draw, net.conv(net.x, kernel=k) if k else net.x, 4, 2) for k in kernels]
    count = data.draw(st.integers(2, len(terms)))
    total = nested_sum(net, data.draw, [net.Mean(*terms[-count:]), *terms[:-count]])
    assert ops(fused(net.model(total), verify=False)[0]) == {"Conv": 1}


def test_a_mean_keeps_its_divisor_when_only_some_terms_merge():
    net = Net()
    source = net.model(net.Mean(net.conv(net.x), net.Relu(net.x), net.conv(net.x, kernel=1)))
    assert ops(fused(source, verify=False)[0])["Conv"] == 1


STAYING = {
    "different ways": lambda n: n.Add(n.conv(padded(n, n.x, 1, "reflect"), pads=[0] * 4), n.conv(n.x)),
    "padding differs": lambda n: n.Add(up(n, n.norm(n.x), 2), up(n, n.x, 2)),
    "the CumSum": lambda n: n.Add(n.conv(n.CumSum(n.x, np.array(3))), n.x),
    "the Resize": lambda n: n.Add(n.Resize(n.conv(n.x), "", np.array([1.0, 1, 2, 2])), up(n, n.x, 2)),
    "the Mul": lambda n: n.Add(n.Mul(n.conv(n.x), n.normal(9, 10)), n.conv(n.x)),
    "cost more": lambda n: n.Add(n.conv(n.x, kernel=(1, 7)), n.conv(n.x, kernel=(7, 1))),
    "has a convolution": lambda n: n.Sub(
        n.AveragePool(n.x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1), n.x
    ),
}


@pytest.mark.parametrize("reason", STAYING)
def test_a_sum_that_stays_says_why(reason):
    net = Net()
    _, report = fused(net.model(STAYING[reason](net)), verify=False)
    assert any(reason in each.reason for each in report.unmerged if each.refused_by == "merge-branches")


@pytest.mark.parametrize("reason", ["dynamic sizes", "unknown"])
def test_a_sum_of_unknown_sizes_says_why(reason):
    net = Net((1, 4, None, None))
    y = net.conv(net.x, strides=[2, 2])
    y = net.Blur(y, domain="custom") if reason == "unknown" else net.Resize(y, "", np.float32([1, 1, 2, 2]))
    _, report = onnxrep.fuse(net.model(net.Add(y, net.x)), verify=False)
    assert any(reason in each.reason for each in report.unmerged if each.refused_by == "merge-branches")


def test_residual_blocks_are_not_reported():
    net = Net()
    x = net.conv(net.x)
    for bend in (net.Relu, net.silu, lambda y: net.Mul(y, net.conv(y, kernel=1))):
        x = net.Add(x, net.conv(bend(net.conv(x))))
    x = net.Add(x, net.conv(net.Add(net.Softmax(x), net.conv(x))))  # attention beside a positional filter
    _, report = fused(net.model(net.Sub(x, net.ReduceMean(x, axes=[1]))), verify=False)
    assert not [each for each in report.unmerged if each.refused_by == "merge-branches"]


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_padded_pool_does_not_swallow_the_other_terms(mode):
    net = Net()
    fused(net.model(net.Add(net.x, net.AveragePool(padded(net, net.x, 1, mode), kernel_shape=[3, 3]))), verify=False)
