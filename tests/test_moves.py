"""Data movement is recognised by what it does, and look-alikes stay."""

import numpy as np
import pytest
from graphs import Net, assert_same, feed_for, fused, ops

import onnxrep

FIXED, DYNAMIC = (1, 4, 6, 8), ("n", 4, "h", "w")
at_both_sizes = pytest.mark.parametrize("shape", [FIXED, DYNAMIC])
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def ints(*values):
    return np.array(values, np.int64)


def left(net, *outputs, **options):
    source = net.model(*outputs)
    return ops(fused(source, feed_for(source, 6), **options)[0])


def cut(net, x, start, end, axis):
    return net.Slice(x, ints(start), ints(end), ints(axis))


def sizes_of(net, x):
    return [net.Gather(net.Shape(x), ints(axis)) for axis in (0, 2, 3)]


def view(net, x, *sizes):
    return net.Reshape(x, net.Concat(*(ints(n) if isinstance(n, int) else n for n in sizes), axis=0))


def shuffle(net, x):
    n, h, w = sizes_of(net, x)
    return view(net, net.Transpose(view(net, x, n, 2, 2, h, w), perm=[0, 2, 1, 3, 4]), n, -1, h, w)


def scattered(net, y, fill):
    y = net.Pad(y, ints(0, 0, 1, 1, 0, 0, 1, 1))
    for order, last, line in (([2, 1, 0, 3], 7, (1, 4, 1, 10)), ([3, 1, 0, 2], 9, (1, 4, 8, 1))):
        y = net.Transpose(y, perm=order)
        for place in (0, last):
            y = net.ScatterND(y, ints([place]), np.broadcast_to(fill.reshape(4, 1, 1), line))
    return net.Transpose(y, perm=[3, 1, 2, 0])


def padded_apart(net, y, fill, split=False):
    parts = net.Split(y, axis=1, outputs=4) if split else [cut(net, y, i, i + 1, 1) for i in range(4)]
    return net.Concat(*(net.Pad(x, ints(0, 0, 1, 1, 0, 0, 1, 1), value) for x, value in zip(parts, fill)), axis=1)


@pytest.mark.parametrize(
    ("border", "shape"),
    [(scattered, FIXED), (padded_apart, FIXED), (padded_apart, DYNAMIC), (lambda *a: padded_apart(*a, True), DYNAMIC)],
)
@pytest.mark.parametrize(("offset", "convs"), [(0, 1), (0.01, 2)])
def test_a_border_in_any_spelling_composes_if_it_is_the_bias(border, shape, offset, convs):
    net = Net(shape)
    bias = net.normal(4)
    y = net.conv(border(net, net.Conv(net.x, net.normal(4, 4, 1, 1), bias), bias + offset), pads=[0] * 4)
    found = left(net, y)
    assert found["Conv"] == convs and (convs == 2 or found.total() == 1)


@at_both_sizes
@pytest.mark.parametrize("order", [[0, 5, 3, 1, 2, 4], [0, 1, 3, 5, 2, 4]])
def test_focus_by_reshape(shape, order):
    net = Net(shape)
    n, h, w = sizes_of(net, net.x)
    h, w = net.Div(h, ints(2)), net.Div(w, ints(2))
    cells = net.Transpose(view(net, net.x, n, 4, h, 2, w, 2), perm=order)
    assert left(net, net.conv(view(net, cells, n, -1, h, w), 16)) == {"Conv": 1}


def test_halves_of_the_image_are_no_focus_at_dynamic_sizes():
    net = Net(DYNAMIC)
    n, h, w = sizes_of(net, net.x)
    h = net.Div(h, ints(2))
    assert left(net, net.conv(view(net, net.x, n, 8, h, w), 8))["Reshape"] == 1


@at_both_sizes
@pytest.mark.parametrize(
    ("target", "nodes"), [(None, {"Slice": 2, "Conv": 1, "Relu": 1}), ("nnie", {"Conv": 2, "Relu": 1})]
)
def test_a_shuffle_that_gathers_its_halves(shape, target, nodes):
    net = Net(shape)
    n, h, w = sizes_of(net, net.x)
    pairs = view(net, net.x, net.Mul(n, ints(2)), 2, net.Mul(h, w))
    halves = view(net, net.Transpose(pairs, perm=[1, 0, 2]), 2, -1, 2, h, w)
    even, odd = (net.Gather(halves, np.array(half)) for half in (0, 1))
    assert left(net, net.Relu(even), net.conv(odd, 2, 2, 1), target=target) == nodes


@at_both_sizes
def test_zero_channels_by_concat(shape):
    net = Net(shape)
    wide = [net.Concat(net.x, net.ConstantOfShape(net.Shape(net.x)), axis=1) for _ in range(2)]
    assert left(net, net.Relu(wide[0])) == {"Pad": 1, "Relu": 1}
    assert left(net, net.conv(wide[1], 8)) == {"Conv": 1}
    assert left(net, net.Add(wide[0], net.conv(net.x, 4, 8))) == {"Conv": 1}


def test_a_concat_of_other_constants_stays():
    net = Net(FIXED)
    assert left(net, net.Concat(net.x, np.ones(FIXED), axis=1)) == {"Concat": 1}


def branches(net):
    return [net.norm(net.conv(net.x)), net.conv(net.x, kernel=1), net.x]


@at_both_sizes
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_stack_of_branches_that_is_summed(shape, axis):
    net = Net(shape)
    stack = net.Concat(*(net.Unsqueeze(y, ints(axis)) for y in branches(net)), axis=axis)
    assert left(net, net.ReduceSum(stack, ints(axis), keepdims=0)) == {"Conv": 1}


@pytest.mark.parametrize(("sizes", "axis", "sums"), [((3, 4), 1, 0), ((4, 3), 2, 1), ((3, 4), 2, 1)])
def test_a_concat_is_a_sum_only_along_its_parts(sizes, axis, sums):
    net = Net(FIXED)
    stack = net.Reshape(net.Concat(*branches(net), axis=1), ints(1, *sizes, 6, 8))
    assert left(net, net.ReduceSum(stack, ints(axis), keepdims=0))["ReduceSum"] == sums


@at_both_sizes
@pytest.mark.parametrize(
    "pair",
    [
        lambda n, x: n.Squeeze(n.Unsqueeze(x, ints(2)), ints(2)),
        lambda n, x: n.DepthToSpace(n.SpaceToDepth(x, blocksize=2), blocksize=2),
        lambda n, x: n.Concat(*n.Split(x, axis=1, outputs=2), axis=1),
        lambda n, x: n.Split(n.Concat(n.Abs(x), x, axis=1), axis=1, outputs=2)[1],
        lambda n, x: cut(n, n.Concat(n.Abs(x), x, axis=1), 4, 8, 1),
        lambda n, x: n.Gather(n.Concat(*(n.Unsqueeze(y, ints(0)) for y in (n.Abs(x), x)), axis=0), np.array(1)),
        lambda n, x: cut(n, n.Pad(x, ints(0, 1, 0, 0, 0, 2, 0, 0)), 1, 5, 1),
        lambda n, x: cut(n, n.Pad(x, ints(0, 0, 1, 0, 0, 0, 1, 0)), 1, -1, 2),
        lambda n, x: n.Gather(n.Gather(x, ints(1, 2, 0, 3), axis=1), ints(2, 0, 1, 3), axis=1),
        lambda n, x: shuffle(n, shuffle(n, x)),
    ],
)
def test_inverse_pairs(shape, pair):
    net = Net(shape)
    assert left(net, net.Relu(pair(net, net.x))) == {"Relu": 1}


@pytest.mark.parametrize("pieces", [[(0, 2), (2, -2), (-2, 2**62)], [(0, 5), (-1, 2**62)], [(0, 3), (3, 6)]])
def test_what_is_the_identity_only_at_some_sizes_stays(pieces):
    net = Net(DYNAMIC)
    source = net.model(net.Concat(*(cut(net, net.x, *piece, 2) for piece in pieces), axis=2))
    result, _ = onnxrep.fuse(source, verify=False)
    for size in range(1, 9):
        assert_same(source, result, feed_for(source, size))


def depthwise(net, x):
    return net.MaxPool(net.silu(net.conv(x, group=4)), kernel_shape=[1, 1])


ROTATE = [
    shuffle,
    lambda n, x: n.Gather(x, ints(1, 2, 3, 0), axis=1),
    lambda n, x: n.Concat(*n.Split(x, ints(1, 3), axis=1, outputs=2)[::-1], axis=1),
]


@at_both_sizes
@pytest.mark.parametrize("permute", ROTATE)
def test_a_permutation_goes_into_the_kernels_on_either_side(shape, permute):
    net = Net(shape)
    before = net.PRelu(net.conv(net.x), net.normal(4, 1, 1))
    before = permute(net, net.Add(depthwise(net, before), net.ConvTranspose(net.x, net.normal(4, 4, 1, 1))))
    after = depthwise(net, net.norm(net.Relu(permute(net, net.x))))
    moves = {"Reshape", "Transpose", "Gather", "Concat"}
    assert moves.isdisjoint(left(net, before))
    assert moves.isdisjoint(left(net, net.conv(after), net.ConvTranspose(net.Elu(after), net.normal(4, 3, 2, 2))))


def test_a_permutation_between_dense_layers():
    net = Net((2, 4))
    y = net.Gather(net.Elu(net.Gemm(net.x, net.normal(4, 4), net.normal(4), alpha=0.3)), ints(1, 2, 3, 0), axis=1)
    z = net.MatMul(net.Elu(net.Gather(net.x, ints(1, 2, 3, 0), axis=1)), net.normal(4, 4))
    assert "Gather" not in left(net, y, z)


def test_a_permutation_stays_when_its_neighbours_are_needed_or_grouped():
    net = Net(FIXED)
    y = net.Relu(net.conv(net.x))
    assert left(net, net.conv(net.Relu(shuffle(net, y)), group=2), y)["Transpose"] == 1


@pytest.mark.parametrize("shape", [(1, 6, 8, 4), ("n", "h", "w", 4)])
def test_transposes_cancel_through_a_residual_network(shape):
    net = Net(shape)
    y = net.x
    for _ in range(3):
        padded = net.Pad(y, ints(0, 1, 1, 0, 0, 1, 1, 0), mode="reflect")
        branch = net.Transpose(net.conv(net.Transpose(padded, perm=TO_FIRST), pads=[0] * 4), perm=TO_LAST)
        y = net.Add(net.PRelu(net.silu(branch), net.normal(4)), y)
    assert left(net, net.ReduceMean(y, axes=[1, 2], keepdims=0))["Transpose"] == 1


@pytest.mark.parametrize(("opset", "target", "transposes"), [(13, None, 0), (11, None, 2), (11, "nnie", 3)])
def test_a_softmax_between_transposes(opset, target, transposes):
    net = Net(FIXED, opset=opset)
    y = net.Transpose(net.Softmax(net.Transpose(net.x, perm=[0, 3, 2, 1]), axis=3), perm=[0, 3, 2, 1])
    assert left(net, y, target=target)["Transpose"] == transposes


def test_a_layer_norm_keeps_its_transposes():
    net = Net(FIXED)
    y = net.Transpose(net.x, perm=TO_LAST)
    assert left(net, net.Transpose(net.Sub(y, net.ReduceMean(y, axes=[-1])), perm=TO_FIRST))["Transpose"] == 2


@at_both_sizes
@pytest.mark.parametrize(("width", "value", "pads"), [(1, 0.0, 0), (1, 1.0, 1), (3, 0.0, 1)])
def test_a_pad_of_zeros_goes_into_an_average_pool(shape, width, value, pads):
    net = Net(shape)
    y = net.Pad(net.x, ints(0, 0, width, 1, 0, 0, 0, 1), value)
    found = left(net, net.AveragePool(y, kernel_shape=[3, 3], strides=[2, 2]))
    assert (found["Pad"], found["AveragePool"]) == (pads, 1)


@pytest.mark.parametrize("axis", [1, 3])
def test_two_pads_become_one(axis):
    net = Net(FIXED)
    widths = ints(0, 1, 2, 3, 0, 3, 0, 1) * (np.arange(8) % 4 != axis)
    assert left(net, net.Pad(net.Pad(net.x, widths), widths)) == {"Pad": 1}


@pytest.mark.parametrize("shape", [(2, 9, 4), ("n", "length", 4)])
@pytest.mark.parametrize("squeezes_first", [False, True])
def test_the_identity_of_a_keras_conv1d_block(shape, squeezes_first):
    net = Net(shape)

    def norm(x):
        return net.Add(net.Mul(x, net.normal(4)), net.normal(4))

    def conv(side):
        y = net.conv(net.Transpose(net.Unsqueeze(net.x, ints(1)), perm=TO_FIRST), kernel=(1, side))
        if squeezes_first:
            return net.Transpose(net.Squeeze(y, ints(2)), perm=[0, 2, 1])
        return net.Squeeze(net.Transpose(y, perm=TO_LAST), ints(1))

    y = net.Add(net.Add(norm(conv(3)), norm(conv(1))), norm(net.x))
    assert left(net, y) == {"Unsqueeze": 1, "Transpose": 2, "Conv": 1, "Squeeze": 1}
