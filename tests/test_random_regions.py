"""Random affine regions must collapse into one convolution that computes the same."""

import numpy as np
from graphs import Net, assert_same, feed_for, fused, ops
from hypothesis import given, settings
from hypothesis import strategies as st


def sizes(rank):
    return st.lists(st.integers(9, 14), min_size=rank, max_size=rank)


def some_scaling(net, draw, x, channels, rank):
    per_channel = (1, channels, *[1] * rank)
    for kind in draw(st.lists(st.sampled_from(["norm", "Mul", "Div", "Add", "Sub", "scalar"]), max_size=2)):
        if kind == "norm":
            x = net.norm(x, channels)
        elif kind == "scalar":
            x = net.Mul(0.7, x)
        else:
            x = net.op(kind, x, net.rng.uniform(0.5, 2, per_channel))
    return x


def nested_sum(net, draw, terms):
    terms = list(draw(st.permutations(terms)))
    while len(terms) > 1:
        op = draw(st.sampled_from(["Add", "Sub", "Sum"]))
        count = draw(st.integers(2, len(terms))) if op == "Sum" else 2
        terms.insert(draw(st.integers(0, len(terms) - count)), net.op(op, *(terms.pop() for _ in range(count))))
    return terms[0]


@given(st.data())
@settings(max_examples=150)
def test_branches_inside_one_window_become_one_convolution(data):
    draw = data.draw
    rank = draw(st.integers(1, 3))
    shape, dynamic = draw(sizes(rank)), draw(st.booleans())
    net = Net((None, 4, *[None] * rank) if dynamic else (2, 4, *shape), opset=draw(st.sampled_from([9, 11, 13, 19])))
    per_axis = lambda values: [draw(values) for _ in range(rank)]  # noqa: E731
    kernel, dilations, strides = (per_axis(st.integers(1, most)) for most in (4, 2, 3))
    groups = draw(st.sampled_from([1, 2, 4]))
    pads = [draw(st.integers(0, (k - 1) * d)) for _ in range(2) for k, d in zip(kernel, dilations)]
    terms = [net.conv(net.x, kernel=kernel, dilations=dilations, strides=strides, pads=pads, group=groups)]
    for _ in range(draw(st.integers(1, 3))):
        # Dropping taps from either end of the window, and as much padding, keeps the output's size.
        cut = [draw(st.integers(0, pad // d)) for pad, d in zip(pads, dilations * 2)]
        cut[rank:] = [min(after, k - 1 - before) for k, before, after in zip(kernel, cut, cut[rank:])]
        inner = [k - before - after for k, before, after in zip(kernel, cut, cut[rank:])]
        inner_pads = [pad - taps * d for pad, taps, d in zip(pads, cut, dilations * 2)]
        own_groups = draw(st.sampled_from([g for g in (1, 2, 4) if g >= groups]))
        window = {"kernel": inner, "dilations": dilations, "strides": strides, "pads": inner_pads}
        terms.append(net.conv(net.x, bias=draw(st.booleans()), group=own_groups, **window))
    keeps_size = all(a + b == (k - 1) * d and a % d == 0 for a, b, k, d in zip(pads, pads[rank:], kernel, dilations))
    if keeps_size and set(strides) == {1} and draw(st.booleans()):
        terms.append(net.x)
    total = nested_sum(net, draw, [some_scaling(net, draw, term, 4, rank) for term in terms])
    source = net.model(net.Relu(some_scaling(net, draw, total, 4, rank)))

    result, _ = fused(source, {"x": np.float32(net.normal(2, 4, *shape))}, verify=False)
    assert ops(result) == {"Conv": 1, "Relu": 1}
    for size in (15, 16, 17) if dynamic else ():
        assert_same(source, result, {"x": np.float32(net.normal(1, 4, *[size] * rank))})


@given(st.data())
@settings(max_examples=80)
def test_expanding_sequences_become_one_convolution(data):
    draw = data.draw
    rank = draw(st.integers(1, 2))
    net = Net((1, 4, *draw(sizes(rank))))
    kernel = draw(st.integers(1, 3))
    window = {
        "kernel": [kernel] * rank,
        "strides": [draw(st.integers(1, 2))] * rank,
        "dilations": [draw(st.integers(1, 2))] * rank,
        "pads": [draw(st.integers(0, kernel - 1)) for _ in range(2 * rank)],
    }
    if draw(st.booleans()):
        y = net.conv(net.conv(net.x, 4, 8, 1, bias=not any(window["pads"]), rank=rank), 8, 6, **window)
    else:
        y = net.conv(some_scaling(net, draw, net.conv(net.x, 4, 8, **window), 8, rank), 8, 6, 1, rank=rank)
    assert ops(fused(net.model(some_scaling(net, draw, y, 6, rank)), verify=False)[0]) == {"Conv": 1}


@given(st.data())
@settings(max_examples=40)
def test_a_branch_that_is_read_elsewhere_keeps_its_name_and_value(data):
    net = Net()
    weight = net.constant(net.normal(4, 4, 3, 3))
    terms = [net.norm(net.Conv(net.x, weight, pads=[1] * 4)) for _ in range(3)]
    needed = data.draw(st.sampled_from(terms))
    other = needed if data.draw(st.booleans()) else net.Relu(needed)
    source = net.model(nested_sum(net, data.draw, terms), other)
    result, _ = fused(source, feed_for(source), verify=False)
    assert ops(result)["Conv"] == 2
    assert needed in {node.output[0] for node in result.graph.node}
