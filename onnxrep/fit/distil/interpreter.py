"""Running a network's steps in torch, on batches of any size, so that gradients reach its weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnxrep.errors import Refusal
from onnxrep.fit.network import Network
from onnxrep.graph import FLOATS, Node
from onnxrep.graph.window import pad_widths, slice_windows, window
from onnxrep.ops.activation import Activation
from onnxrep.ops.linear import Linear
from onnxrep.ops.resize import Resize
from onnxrep.ops.traits import POOLS, RESHAPES, RESIZES

Operator = Callable[..., Any]
Parameters = Mapping[str, Sequence[Tensor]]


def as_tensor(values: np.ndarray, device: torch.device | None = None) -> Tensor:
    """Floats become float32, and images channels-last, in which the CPU convolves fastest."""
    tensor = torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None, device=device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


class Interpreter:
    """Takes every tensor's first axis for the batch. Raises Refusal for an operator that it does not have."""

    def __init__(self, network: Network, device: torch.device | None = None) -> None:
        self.network = network
        others = [step for step in network.steps if not step.weights and not step.activation]
        self._operators = {step: _operator(step.node) for step in others}
        stored = {tensor.name: tensor.value for step in network.steps for tensor in step.inputs}
        self._constants = {name: as_tensor(values, device) for name, values in stored.items() if values is not None}

    def __call__(self, batch: Tensor, parameters: Parameters, swapped: Collection[str]) -> dict[str, Tensor]:
        """Every tensor by name."""
        values = {**self._constants, self.network.input.name: batch}
        for step in self.network.steps:
            inputs = [values.get(tensor.name) for tensor in step.inputs]
            if step.layer and step.weights:
                results = _layer(step.layer, values[step.layer.source.name], *parameters[step.name])
            elif step.activation:
                results = _activation(step.activation, values[step.activation.source.name], step.name in swapped)
            else:
                results = self._operators[step](*inputs)
            names = (tensor.name for tensor in step.node.outputs)
            values.update(zip(names, [results] if isinstance(results, Tensor) else results))
        return values


def _layer(layer: Linear, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    axes = layer.axes
    if not axes:
        return functional.linear(x, kernel, bias)
    pads, strides = [a.before for a in axes], [a.stride for a in axes]
    pointwise = all(a.span == 1 for a in axes)
    if any(a.before != a.after or (pointwise and a.before) for a in axes):
        x, pads = _padded(x, [(a.before, a.after) for a in axes]), [0] * len(axes)
    if pointwise and max(strides) > 1:  # torch 2.14 corrupts memory in the backward pass of the strided form
        x, strides = x[(..., *(slice(None, None, n) for n in strides))], [1] * len(axes)
    return getattr(functional, f"conv{len(axes)}d")(
        x, kernel, bias, strides, pads, [a.dilation for a in axes], layer.groups
    )


def _activation(activation: Activation, x: Tensor, swapped: bool) -> Tensor:
    kind, alpha = activation.stand_in if swapped else activation.kind, activation.alpha
    if kind == "Swish":
        return functional.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)
    return functional.leaky_relu(x, alpha) if kind == "LeakyRelu" else _CURVES[kind](x)


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0.0) -> Tensor:
    return functional.pad(x, [n for pair in reversed(widths) for n in pair], value=value)


def _operator(node: Node) -> Operator:
    if node.op in _PLAIN:
        return _PLAIN[node.op]
    if node.op not in _BUILT or node.output.size is None:
        raise Refusal(f"distillation cannot run the {node.op.removeprefix('::')} {node.label!r}")
    return _BUILT[node.op](node)


def _shape(node: Node) -> Any:
    return node.output.shape


def _pool(node: Node) -> Operator:
    axes, rounds_up = window(node), bool(node.attrs.get("ceil_mode"))
    widths, sizes = [(a.before, a.after) for a in axes], ([a.span for a in axes], [a.stride for a in axes])
    if node.op == "MaxPool":
        pool = getattr(functional, f"max_pool{len(axes)}d")
        return lambda x: pool(_padded(x, widths, -torch.inf), *sizes, ceil_mode=rounds_up)
    pool = getattr(functional, f"avg_pool{len(axes)}d")

    def mean(x: Tensor) -> Tensor:
        return pool(_padded(x, widths), *sizes, ceil_mode=rounds_up)

    return mean if node.attrs.get("count_include_pad") else lambda x: mean(x) / mean(torch.ones_like(x[:1, :1]))


def _resize(node: Node) -> Operator:
    size, resize = _shape(node)[2:], Resize.of(node)
    if resize.mode == "nearest":
        return lambda x, *_: functional.interpolate(x, size)
    corners = resize.transform == "align_corners"
    return lambda x, *_: functional.interpolate(x, size, mode="bilinear", align_corners=corners)


def _transposed(node: Node) -> Operator:
    rank, get = len(_shape(node)) - 2, node.attrs.get
    geometry = get("strides", 1), get("pads", [0] * rank)[:rank], get("output_padding", 0), get("group", 1)
    convolve = getattr(functional, f"conv_transpose{rank}d")
    return lambda x, kernel, bias=None: convolve(x, kernel, bias, *geometry, get("dilations", 1))


def _reduce(function: Operator, node: Node) -> Operator:
    axes = node.argument(1, "axes") or list(range(2, node.inputs[0].rank or 0))
    return lambda x, *_: function(x, axes, keepdim=bool(node.attrs.get("keepdims", 1)))


def _slice(node: Node) -> Operator:
    windows = slice_windows(node, len(_shape(node))) or ()
    return lambda x, *_: x[(slice(None), *windows[1:])]


def _split(node: Node) -> Operator:
    axis = node.attrs.get("axis", 0)
    return lambda x, *_: x.split([(tensor.shape or ())[axis] for tensor in node.outputs], axis)


def _concat(node: Node) -> Operator:
    return lambda *parts: torch.cat([x.expand(max(map(len, parts)), *x.shape[1:]) for x in parts], node.attrs["axis"])


def _gather(node: Node) -> Operator:
    before = (slice(None),) * (node.attrs.get("axis", 0) % (node.inputs[0].rank or 1))
    return lambda x, index: x[(*before, index.long())]


def _clip(node: Node) -> Operator:
    low, high = node.argument(1, "min", -torch.inf), node.argument(2, "max", torch.inf)
    return lambda x, *_: x.clamp(low, high)


def _norm(node: Node) -> Operator:
    epsilon, axis = node.attrs.get("epsilon", 1e-5), node.attrs.get("axis", -1)
    return {
        "BatchNormalization": lambda x, gamma, beta, *moments: functional.batch_norm(
            x, *moments, weight=gamma, bias=beta, eps=epsilon
        ),
        "InstanceNormalization": lambda x, gamma, beta: functional.group_norm(x, len(gamma), gamma, beta, epsilon),
        "LayerNormalization": lambda x, *affine: functional.layer_norm(x, x.shape[axis:], *affine, eps=epsilon),
    }[node.op]


_PLAIN: dict[str, Operator] = {
    **{op: getattr(torch, op.lower()) for op in ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Exp", "Log")},
    **{op: getattr(torch, op.lower()) for op in ("Sqrt", "Erf", "Reciprocal", "Relu", "Sigmoid", "Tanh", "MatMul")},
    "Identity": lambda x: x,
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "PRelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "Softplus": functional.softplus,
}
_CURVES: dict[str, Operator] = {
    **{kind: getattr(functional, kind.lower()) for kind in ("Relu", "Sigmoid", "HardSwish", "Mish", "Gelu")},
    "Clip": functional.relu6,
    "HardSigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
}
_BUILT: dict[str, Callable[[Node], Operator]] = {
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), partial(_reduce, torch.mean)),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), partial(_reduce, torch.amax)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "LayerNormalization"), _norm),
    **dict.fromkeys(RESHAPES, lambda node: lambda x, *_: x.reshape(-1, *_shape(node)[1:])),
    "ReduceSum": partial(_reduce, torch.sum),
    "ConvTranspose": _transposed,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Gather": _gather,
    "Clip": _clip,
    "Cast": lambda node: lambda x: x.float() if node.output.dtype in FLOATS else x.long(),
    "Expand": lambda node: lambda x, _: x.expand(-1, *_shape(node)[1:]),
    "Pad": lambda node: lambda x, *_: _padded(x, pad_widths(node, x.ndim) or (), node.argument(2, "value", 0.0)),
    "Transpose": lambda node: lambda x: x.permute(node.attrs.get("perm") or [*range(x.ndim)][::-1]),
    "Softmax": lambda node: lambda x: x.softmax(node.attrs.get("axis", -1)),
    "HardSigmoid": lambda node: lambda x: (x * node.attrs.get("alpha", 0.2) + node.attrs.get("beta", 0.5)).clamp(0, 1),
}
