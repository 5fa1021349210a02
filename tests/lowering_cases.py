"""Small models for the `nnie` target: those that lower, with the operators that result, and those that cannot."""

from collections import Counter

import numpy as np
from graphs import OLD_RUNTIME, Net, run
from onnx import TensorProto
from onnx.helper import make_tensor_value_info

LOWERED, REFUSED = {}, {}
BATCH, SIDES = ("n", 4, 6, 8), ("n", 4, "h", "w")
FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
END = 2**63 - 1


def _maker(build, net):
    def make():
        n = Net(**{"shape": (1, 4, 6, 8), **net})
        outputs = build(n)
        model = n.model(*([outputs] if isinstance(outputs, str) else outputs))
        for place, info in enumerate(model.graph.output):
            if not info.type.tensor_type.HasField("shape"):  # which ONNX cannot infer after a dynamic view
                info.CopyFrom(make_tensor_value_info(info.name, TensorProto.FLOAT, [None] * run(model)[place].ndim))
        return model

    return make


def lowers(name, build, result, **net):
    LOWERED[name] = _maker(build, net), Counter(result.split())


def refuses(name, build, reason, **net):
    REFUSED[name] = _maker(build, net), reason


def ints(*values):
    return np.array(values, np.int64)


def resize(n, rows=2, columns=None, **attrs):
    scales = np.array([1, 1, rows, columns or rows], np.float32)
    roi = [] if n.opset < 11 else [np.zeros(0, np.float32)]
    return n.Resize(n.x, *roi, scales, **attrs)


def cut(n, x, start, end, axis=1, step=1):
    return n.Slice(x, ints(start), ints(end), ints(axis), ints(step))


def size(n, x, axis):
    return n.Gather(n.Shape(x), ints(axis))


def view(n, x, *sizes):
    """As `x.view(x.size(0), ...)` is exported."""
    return n.Reshape(x, n.Concat(size(n, x, 0), *(s if isinstance(s, str) else ints(s) for s in sizes), axis=0))


def pool(n, op, kernel, stride, pads, x=None, **attrs):
    return n.op(op, x or n.x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=pads, **attrs)


def loud(n):
    return n.Mul(n.x, 8.0)


def gate(n):
    return n.Sigmoid(n.GlobalAveragePool(n.x))


def focus(n):
    corners = ((0, 0), (1, 0), (0, 1), (1, 1))
    return n.Concat(*(cut(n, cut(n, n.x, row, END, 2, 2), column, END, 3, 2) for row, column in corners), axis=1)


def excite(n):
    squeezed = n.Relu(n.MatMul(n.ReduceMean(n.x, axes=[2, 3], keepdims=0), n.normal(4, 4)))
    return n.Mul(n.x, n.Expand(n.Reshape(squeezed, n.Concat(size(n, n.x, 0), ints(4, 1, 1), axis=0)), n.Shape(n.x)))


def attend(n, **conv):
    """ECA, as its authors write it."""
    row = n.Transpose(n.Squeeze(n.GlobalAveragePool(n.x), ints(3)), perm=[0, 2, 1])
    mixed = n.Transpose(n.Conv(row, n.normal(1, 1, 3), **conv), perm=[0, 2, 1])
    return n.Mul(n.x, n.Sigmoid(n.Unsqueeze(mixed, ints(3))))


def along_rows(n):
    first = n.Relu(n.Conv(n.Reshape(n.x, ints(1, 4, 48)), n.normal(6, 2, 3), n.normal(6), group=2, strides=[2]))
    return n.Flatten(n.Sigmoid(n.Conv(first, n.normal(2, 6, 2))))


def shuffle(n):
    rows, columns = size(n, n.x, 2), size(n, n.x, 3)
    return view(n, n.Transpose(view(n, n.x, 2, 2, rows, columns), perm=[0, 2, 1, 3, 4]), -1, rows, columns)


def rearranged(n, middle, order, end):
    return n.Reshape(n.Transpose(n.Reshape(n.x, ints(*middle)), perm=order), ints(*end))


def normalize(n):
    return n.Div(n.x, n.Expand(n.Clip(n.ReduceL2(n.x, axes=[1]), 1e-12), n.Shape(n.x)))


def first(n, x):
    return n.Transpose(x, perm=[0, 3, 1, 2])


def last(n, x):
    return n.Transpose(x, perm=[0, 2, 3, 1])


def keras(n):
    """Only the convolutions are in NCHW."""
    y = last(n, n.conv(first(n, n.Tanh(n.Div(n.x, 1 + n.normal(4) ** 2)))))
    y = n.Mul(n.Add(n.silu(y), y), n.normal(1, 1, 1, 4))
    y = last(n, n.conv(first(n, n.Concat(y, n.Tanh(y), axis=-1)), 8))
    return n.ReduceMean(y, axes=[1, 2], keepdims=0)


def excite_last(n):
    y = last(n, n.x)
    return first(n, n.Mul(n.Sigmoid(n.MatMul(n.ReduceMean(y, axes=[1, 2]), n.normal(4, 4))), y))


def doubled_sizes(n):
    shape = n.Shape(n.x)
    return n.Resize(n.x, "", "", n.Concat(cut(n, shape, 0, 2, 0), n.Mul(cut(n, shape, 2, 4, 0), ints(2)), axis=0))


CAPPED = "Relu Mul Mul Add Max Mul"
UP, EDGED = "ConvTranspose", "Split Concat Split Concat ConvTranspose"
lowers("nearest", lambda n: resize(n, 3, 2, **FLOOR), UP)
lowers("nearest at dynamic sizes", lambda n: resize(n, 4), UP, shape=SIDES)
lowers("nearest, opset 10", resize, UP, opset=10)
lowers("upsample, opset 9", lambda n: n.Upsample(n.x, np.array([1, 1, 2, 2], np.float32)), UP, opset=9)
lowers("upsample, opset 7", lambda n: n.Upsample(n.x, scales=[1.0, 1.0, 3.0, 3.0]), UP, opset=7)
lowers("sizes", lambda n: n.Resize(n.x, "", "", ints(1, 4, 18, 8)), UP)
if not OLD_RUNTIME:
    lowers("sizes of two axes", lambda n: n.Resize(n.x, "", "", ints(16, 12), axes=[-1, 2]), UP, opset=18)
lowers("sizes from the shape", lambda n: n.Relu(doubled_sizes(n)), "ConvTranspose Relu", shape=SIDES)
lowers("aligned by two", lambda n: resize(n, coordinate_transformation_mode="align_corners"), UP)
lowers("one pixel, any mode", lambda n: resize(n, 5, mode="linear"), UP, shape=(1, 4, 1, 1))
lowers("linear", lambda n: resize(n, mode="linear"), EDGED)
lowers("linear by three and four", lambda n: resize(n, 3, 4, mode="linear"), EDGED, shape=BATCH)
lowers("linear, opset 10", lambda n: resize(n, mode="linear"), EDGED, opset=10)
lowers("cubic", lambda n: resize(n, 2, 3, mode="cubic"), EDGED)
lowers("halved", lambda n: resize(n, 0.5, mode="linear"), "Conv")
lowers("fp16", lambda n: n.Clip(resize(n), 0.0, 6.0), f"{UP} {CAPPED}", dtype=np.float16)
MATRICES, ALIGNED = "Transpose Conv Transpose Conv Transpose", {"coordinate_transformation_mode": "align_corners"}
lowers("half pixel, floor", lambda n: resize(n, nearest_mode="floor"), MATRICES)
lowers("fraction", lambda n: resize(n, 1.5, 0.7, mode="linear"), MATRICES)
lowers("aligned linear", lambda n: resize(n, mode="linear", **ALIGNED), MATRICES, shape=BATCH)
lowers("aligned cubic", lambda n: n.Resize(n.x, "", "", ints(1, 4, 11, 5), mode="cubic", **ALIGNED), MATRICES)
refuses("aligned to no whole size", lambda n: resize(n, 1.3, mode="linear", **ALIGNED), "runtimes disagree")
refuses("aligned at dynamic sizes", lambda n: resize(n, mode="linear", **ALIGNED), "--input-shape", shape=SIDES)
refuses("antialias", lambda n: resize(n, 0.5, mode="linear", antialias=1), "at the edges differently", opset=18)
refuses("squeeze without axes", lambda n: n.Relu(n.Squeeze(n.GlobalAveragePool(n.x))), "without axes", shape=BATCH)
refuses("linear at dynamic sizes", lambda n: resize(n, mode="linear"), "--input-shape", shape=SIDES)
refuses("fixed sizes of dynamic", lambda n: n.Resize(n.x, "", "", ints(1, 4, 14, 14)), "--input-shape", shape=SIDES)

lowers("relu6", lambda n: n.Clip(loud(n), 0.0, 6.0), f"Mul {CAPPED}")
lowers("relu6, opset 9", lambda n: n.Clip(loud(n), min=0.0, max=6.0), f"Mul {CAPPED}", opset=9)
lowers("relu6 of tiny values", lambda n: n.Clip(n.Mul(n.x, 1e-9), 0.0, 6.0), f"Mul {CAPPED}")
lowers("clip", lambda n: n.Clip(n.x, -0.5, 0.7), "Mul Add Max Mul Mul Add Max Mul")
lowers("clip of loud values", lambda n: n.Clip(n.Mul(n.x, 1e9), 0.0, 0.01), f"Mul {CAPPED}")
lowers("log of a clip", lambda n: n.Log(n.Clip(n.conv(n.x), 1e-12)), "Conv Mul Add Max Log")
lowers("log of a min", lambda n: n.Log(n.Neg(n.Min(n.x, -1e-8))), "Mul Mul Add Max Mul Mul Log")
SOFTPLUS = "Abs Mul Exp Add Mul Add Log Relu Sum"
lowers("log of a softplus", lambda n: n.Log(n.Softplus(loud(n))), f"Mul {SOFTPLUS} Log")
lowers("softplus with a floor", lambda n: n.Log(n.Add(n.Softplus(loud(n)), 1e-9)), f"Mul {SOFTPLUS} Add Log")
lowers("tail of a softplus", lambda n: n.Softplus(n.Sub(n.conv(n.x), 20.0)), f"Conv {SOFTPLUS}")
lowers("clip from below", lambda n: n.Clip(n.x, 0.0), "Relu")
lowers("hard sigmoid", lambda n: n.HardSigmoid(n.conv(loud(n))), f"Conv {CAPPED}")
lowers("hard swish", lambda n: n.HardSwish(loud(n)), f"Mul Mul Add {CAPPED} Mul", opset=14)
if not OLD_RUNTIME:
    lowers("swish", lambda n: n.Swish(n.x, alpha=1.7), "Mul Sigmoid Mul", opset=24)
lowers("mish", lambda n: n.Mish(n.Mul(n.x, 99.0)), f"Mul {SOFTPLUS} Tanh Mul", opset=18)
lowers("softsign", lambda n: n.Softsign(n.x), "Abs Add Pow Mul")
lowers("selu", lambda n: n.Selu(n.x), "Mul Relu Mul Exp Relu Mul Add Add Mul")
lowers("celu", lambda n: n.Celu(n.x, alpha=2.0), "Mul Relu Mul Exp Relu Mul Add Add")
lowers("gelu", lambda n: n.Gelu(n.x, approximate="tanh"), "Mul Mul Add Mul Sigmoid Mul", opset=20)
lowers("slopes", lambda n: n.PRelu(n.PRelu(n.LeakyRelu(n.x), n.normal(4, 1, 1)), [0.2]), "LeakyRelu PRelu PRelu")
lowers("lrn", lambda n: n.LRN(n.x, size=3, alpha=0.5, bias=2.0), "LRN Mul")
refuses("exact gelu", lambda n: n.Gelu(n.x), "approximate='tanh'", opset=20)

lowers("max", lambda n: n.Max(n.x, n.Tanh(n.x), n.normal(4, 1, 1)), "Tanh Max Mul Add Max")
lowers("min", lambda n: n.Min(n.x, n.Tanh(n.x)), "Tanh Mul Mul Max Mul")
lowers("sub", lambda n: n.Sub(n.x, n.Tanh(n.x)), "Tanh Mul Add")
lowers("sub from a constant", lambda n: n.Sub(n.normal(4, 1, 1), n.x), "Mul Add")
lowers("div", lambda n: n.Div(n.x, gate(n)), "GlobalAveragePool Sigmoid Pow Mul")
lowers("neg and roots", lambda n: n.Neg(n.Reciprocal(n.Sqrt(n.Exp(n.x)))), "Exp Pow Pow Mul")
lowers("square", lambda n: n.Add(n.Mul(n.x, n.x), n.Pow(n.x, 3.0)), "Mul Pow Add")
lowers("mean", lambda n: n.Mean(n.x, n.Abs(n.x), n.Tanh(n.x)), "Abs Tanh Add Add Mul")
lowers("norm", lambda n: n.norm(n.Relu(n.x)), "Relu BatchNormalization")
lowers("norm of a vector", lambda n: n.norm(n.Relu(n.x)), "Relu BatchNormalization", shape=(2, 4))
lowers("excite", excite, "GlobalAveragePool Flatten Gemm Relu Reshape Mul", shape=BATCH)
lowers("gate added", lambda n: n.Add(gate(n), n.x), "GlobalAveragePool Sigmoid ConvTranspose Add")
lowers("mask", lambda n: n.Mul(n.x, n.Sigmoid(n.ReduceMean(n.x, axes=[1]))), "Conv Sigmoid Conv Mul", shape=SIDES)
lowers("largest channel", lambda n: n.ReduceMax(n.x, axes=[1]), "Split Max Split Max Max", shape=(1, 7, 3, 4))
lowers("rows", lambda n: n.Mul(n.x, n.ReduceMax(n.x, axes=[-1])), "MaxPool ConvTranspose Mul")
refuses("a constant for each pixel", lambda n: n.Add(n.x, n.normal(6, 8)), "varies over more than the channels")

lowers("mean, opset 18", lambda n: n.ReduceMean(n.x, ints(-1, -2)), "GlobalAveragePool", opset=18, shape=SIDES)
lowers("sum", lambda n: n.ReduceSum(n.x, ints(2, 3), keepdims=0), "GlobalAveragePool Mul Flatten")
lowers(
    "mean of means",
    lambda n: n.ReduceMean(n.ReduceMean(n.x, axes=[3], keepdims=0), axes=[2], keepdims=0),
    "GlobalAveragePool Flatten",
)
lowers(
    "mean of a view",
    lambda n: n.ReduceMean(view(n, n.x, 4, -1), axes=[2], keepdims=0),
    "GlobalAveragePool Flatten",
    shape=BATCH,
)
lowers("mean of all", lambda n: n.ReduceMean(n.x, axes=[1, 2, 3]), "GlobalAveragePool Conv", shape=SIDES)
lowers("sum of channels and rows", lambda n: n.ReduceSum(n.x, ints(1, 2)), "AveragePool Conv")
lowers("long rows", lambda n: n.ReduceMean(n.x, axes=[3]), "AveragePool AveragePool", shape=(1, 2, 4, 300))
refuses("rows of a prime length", lambda n: n.ReduceMax(n.x, axes=[3]), "its kernel is 257", shape=(1, 2, 4, 257))
lowers("normalize", normalize, "Mul Gemm Pow Mul Add Max Gemm Pow Mul", shape=(2, 4))
lowers(
    "log softmax",
    lambda n: n.LogSoftmax(n.Mul(n.x, 200.0)),
    "Mul Split Max Split Max Mul Gemm Add Exp Gemm Log Mul Gemm Add",
    shape=(2, 4),
)
refuses("log softmax of rows", lambda n: n.LogSoftmax(n.x), "only over the channels")
refuses("mean of the batch", lambda n: n.ReduceMean(n.x, axes=[0]), "reduces these axes", shape=(2, 4, 6, 8))

lowers("view", lambda n: n.Add(n.MatMul(view(n, n.x, -1), n.normal(192, 3)), n.normal(3)), "Flatten Gemm", shape=BATCH)
lowers("squeeze", lambda n: n.Softmax(n.Squeeze(n.GlobalMaxPool(n.x), ints(2, 3))), "GlobalMaxPool Flatten Softmax")
lowers("unsqueeze", lambda n: n.Unsqueeze(n.Unsqueeze(n.x, ints(2)), ints(3)), "Reshape", shape=("n", 4))
lowers("gemm", lambda n: n.Gemm(n.x, n.normal(4, 3), n.normal(1, 3), alpha=0.5, beta=2.0), "Gemm", shape=(2, 4))
lowers("matmul, channels last", lambda n: n.MatMul(n.x, n.normal(8, 3)), "Transpose Transpose Conv Transpose")
lowers("transpose", lambda n: n.Transpose(n.x, perm=[0, 3, 1, 2]), "Transpose Transpose")
lowers("transpose of one pixel", lambda n: n.Transpose(n.x, perm=[0, 2, 1, 3]), "Reshape", shape=(1, 4, 1, 1))
lowers("softmax of channels", lambda n: n.Softmax(n.x, axis=1), "Softmax")
refuses("softmax, opset 11", lambda n: n.Softmax(n.x, axis=1), "several axes", opset=11)
refuses("reshape to 3-D", lambda n: n.Reshape(n.x, ints(1, 4, 48)), "must be 4-D")
refuses("reshape of the batch", lambda n: n.Reshape(n.x, ints(4, 1, 6, 8)), "leave the batch alone")
refuses("product of two", lambda n: n.MatMul(n.x, n.Relu(n.x)), "two computed tensors", shape=(1, 4, 6, 6))
refuses("rows for columns", lambda n: n.Transpose(n.x, perm=[0, 1, 3, 2]), "its order is [0, 1, 3, 2]")

NHWC = (1, 6, 8, 4)
lowers(
    "keras",
    keras,
    "Transpose Transpose Mul Tanh Conv Sigmoid Mul Add Mul Tanh Concat Conv GlobalAveragePool Flatten",
    shape=NHWC,
)
lowers("excite, channels last", excite_last, "GlobalAveragePool Conv Sigmoid Mul", shape=SIDES)
lowers(
    "mlp, channels last",
    lambda n: first(n, n.Mul(n.Relu(n.MatMul(last(n, n.x), n.normal(4, 4))), n.normal(4))),
    "Conv Relu Mul",
    shape=BATCH,
)
lowers("resize, channels last", lambda n: first(n, n.Resize(last(n, n.x), "", np.array([1, 2, 3, 1], np.float32))), UP)
lowers("sizes, channels last", lambda n: first(n, n.Resize(last(n, n.x), "", "", ints(1, 12, 8, 4))), UP)
lowers("a constant for each column", lambda n: n.Sub(n.normal(8), n.x), "Transpose Transpose Mul Add Transpose")
lowers(
    "channels first already",
    lambda n: n.Div(n.Softsign(first(n, n.x)), n.normal(4, 1, 1)),
    "Transpose Transpose Abs Add Pow Mul Mul",
    shape=NHWC,
)

lowers("focus", focus, "Conv")
lowers("focus at dynamic sizes", focus, "Conv", shape=("n", 4, "h", 8))
lowers("space to depth", lambda n: n.SpaceToDepth(n.x, blocksize=2), "Conv")
lowers("depth to space", lambda n: n.DepthToSpace(n.x, blocksize=2), UP, shape=(1, 8, 3, 4))
lowers("pixel shuffle", lambda n: n.DepthToSpace(n.x, blocksize=2, mode="CRD"), UP, shape=("n", 8, "h", "w"))
lowers("channel shuffle", shuffle, "Conv", shape=SIDES)
lowers("channel shuffle in 4-D", lambda n: rearranged(n, (1, 2, 2, 48), [0, 2, 1, 3], (1, 4, 6, 8)), "Conv")
lowers("unshuffle", lambda n: rearranged(n, (1, 4, 3, 2, 4, 2), [0, 1, 3, 5, 2, 4], (1, 16, 3, 4)), "Conv")
lowers("shuffle in 6-D", lambda n: rearranged(n, (1, 1, 2, 2, 6, 8), [0, 1, 4, 2, 5, 3], (1, 1, 12, 16)), UP)
refuses("rows shuffled", lambda n: rearranged(n, (1, 4, 2, 3, 8), [0, 1, 3, 2, 4], (1, 4, 6, 8)), "5-D tensor")

lowers("halves", lambda n: n.Mul(cut(n, n.x, 0, 2), cut(n, n.x, 2, END)), "Split Mul", shape=SIDES)
lowers("overlapping", lambda n: [cut(n, n.x, 1, 4), cut(n, n.x, 0, -1)], "Split Concat Concat")
lowers("halves as outputs", lambda n: [cut(n, n.x, 3, 8, 3), cut(n, n.x, 0, 3, 3)], "Split")
lowers("some channels", lambda n: cut(n, n.x, 1, 3), "Conv")
lowers("crop", lambda n: cut(n, cut(n, n.x, 1, -2, 2), 2, END, 3, 3), "Conv")
lowers("a step past the end", lambda n: cut(n, n.x, 4, END, 3, 2**56), "Conv")
lowers("gather", lambda n: n.Gather(n.x, ints(2, 0, -1), axis=1), "Conv")
lowers("one channel", lambda n: n.Unsqueeze(n.Gather(n.x, np.array(-2), axis=1), ints(1)), "Conv", shape=BATCH)
refuses("one row", lambda n: n.Gather(n.x, np.array(1), axis=2), "constant list of channels")
lowers("split", lambda n: n.Mul(*n.Split(n.x, ints(2, 2), axis=1, outputs=2)), "Split Mul")
lowers("uneven split", lambda n: n.Split(n.x, axis=-1, num_outputs=3, outputs=3), "Split", opset=18)
lowers("unused part", lambda n: n.Split(n.x, ints(1, 3), axis=1, outputs=2)[1], "Conv")
lowers("unused part, opset 9", lambda n: n.Split(n.x, axis=1, outputs=2)[0], "Gemm", opset=9, shape=(1, 4))
lowers("zero pad", lambda n: n.Pad(n.x, ints(0, 0, 1, 0, 0, 0, 2, 3)), "Conv")
lowers("channel pad", lambda n: n.Pad(n.x, ints(0, 1, 0, 0, 0, 2, 0, 0)), "Conv")
lowers("reflection", lambda n: n.Pad(n.x, ints(0, 0, 2, 1, 0, 0, 2, 3), mode="reflect"), "Split Concat Split Concat")
lowers("wrap", lambda n: n.Pad(n.x, ints(0, 0, 0, 3, 0, 0, 0, 9), mode="wrap"), "Split Concat", opset=19)
refuses("huge reflection", lambda n: n.Pad(n.x, ints(0, 0, 0, 2**31, 0, 0, 0, 0), mode="reflect"), "too long to lower")
refuses("wide edge", lambda n: n.Pad(n.x, ints(0, 0, 10**5, 0, 0, 0, 0, 0), mode="edge"), "would join 100,000 rows")
refuses("huge stride", lambda n: pool(n, "MaxPool", 2, 2**40, [0, 0, 1, 1]), "in its strides is too large")
refuses(
    "huge input", lambda n: n.Reshape(n.x, ints(0, 0, 0, -1)), "needs sizes which are dynamic", shape=tuple("abcdef")
)
refuses("empty part", lambda n: n.Concat(*n.Split(n.x, ints(1, 0, 3), axis=1, outputs=3)[::-1], axis=1), "empty tensor")
refuses("pad of ones", lambda n: n.Pad(n.x, ints(0, 0, 1, 1, 0, 0, 1, 1), 1.0), "other than zero")

lowers("same padding", lambda n: n.conv(n.x, strides=[2, 2], auto_pad="SAME_UPPER"), "Conv")
lowers("uneven, dilated", lambda n: n.conv(n.x, dilations=[2, 3], pads=[0, 3, 2, 1], group=2), "Conv", shape=SIDES)
lowers(
    "output padding",
    lambda n: n.ConvTranspose(n.x, n.normal(4, 3, 3, 3), n.normal(6), group=2, strides=[2, 2], output_padding=[1, 1]),
    UP,
)
lowers("dilated transposed", lambda n: n.ConvTranspose(n.x, n.normal(4, 3, 2, 3), dilations=[2, 1]), UP)
lowers(
    "same, transposed", lambda n: n.ConvTranspose(n.x, n.normal(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"), UP
)
lowers("too many groups", lambda n: n.conv(n.x, 2050, 2050, 1, group=2050), "Conv", shape=(1, 2050, 2, 2))
ECA = "GlobalAveragePool Reshape Conv Reshape Sigmoid Mul"
lowers("channel attention", lambda n: attend(n, pads=[1, 1]), ECA, shape=SIDES)
lowers("channel attention, uneven", lambda n: attend(n, pads=[3, 1], dilations=[2]), ECA)
lowers("1-D between reshapes", along_rows, "Reshape Conv Relu Conv Sigmoid Flatten")
refuses("1-D", lambda n: n.conv(n.x, rank=1), "it is 1-D", shape=(1, 4, 9))
refuses("too wide", lambda n: n.Relu(n.x), "4097 wide", shape=(1, 1, 1, 4097))
refuses("long kernel", lambda n: n.conv(n.x, kernel=(1, 257)), "its kernel is 257")

lowers("pool that rounds down", lambda n: pool(n, "MaxPool", 3, 2, [1] * 4), "MaxPool Conv")
lowers("pool, opset 9", lambda n: pool(n, "MaxPool", 3, 2, [1] * 4), "MaxPool Conv", opset=9)
lowers("pool at dynamic sizes", lambda n: pool(n, "MaxPool", 2, 2, [0] * 4), "MaxPool Conv", shape=SIDES)
lowers(
    "pool over one pixel", lambda n: pool(n, "MaxPool", 3, 2, [0] * 4, ceil_mode=1), "MaxPool Conv", shape=(1, 4, 2, 2)
)
lowers("pool that fits", lambda n: pool(n, "MaxPool", 2, 2, [0] * 4), "MaxPool")
lowers("pool padded at the end", lambda n: pool(n, "MaxPool", 3, 2, [0, 0, 1, 1]), "MaxPool")
lowers("pool of tiny YOLO", lambda n: pool(n, "MaxPool", 2, 1, [0, 0, 1, 1]), "MaxPool Conv")
lowers("average that rounds down", lambda n: pool(n, "AveragePool", 3, 2, [1] * 4, count_include_pad=1), "Conv")
lowers(
    "average without padding",
    lambda n: pool(n, "AveragePool", 3, 1, [1] * 4),
    "AveragePool Mul Add AveragePool Pow Mul",
)
lowers("average that rounds up", lambda n: pool(n, "AveragePool", 3, 2, [0] * 4, ceil_mode=1), "AveragePool")
lowers(
    "padded average",
    lambda n: pool(n, "AveragePool", 3, 1, [0] * 4, n.Pad(n.x, ints(0, 0, 1, 1, 0, 0, 1, 1))),
    "AveragePool",
)
lowers(
    "pool padded with minus infinity",
    lambda n: pool(n, "MaxPool", 3, 2, [0] * 4, n.Pad(n.x, ints(0, 0, 0, 0, 0, 0, 1, 1), -np.inf)),
    "MaxPool",
)
lowers(
    "padded pool with nothing to round",
    lambda n: pool(n, "MaxPool", 2, 1, [0] * 4, n.Pad(n.x, ints(0, 0, 0, 0, 0, 0, 1, 1), -np.inf), ceil_mode=1),
    "MaxPool Conv",
)
refuses("dilated pool", lambda n: pool(n, "MaxPool", 2, 1, [0] * 4, dilations=[2, 2]), "its dilation is 2")
refuses("17 outputs", lambda n: [n.Relu(n.x) for _ in range(17)], "it has 17")
