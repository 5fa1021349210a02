"""The layers on both sides of an activation, which take a hinge's factors at no cost."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from onnxrep.fit.network import Network, Step, Variant
from onnxrep.fit.refit import is_refitted
from onnxrep.fit.weights import Weights
from onnxrep.graph import Tensor
from onnxrep.graph.evaluate import CannotEvaluate, compute
from onnxrep.ops.traits import MOVING, RESIZES, WEIGHTED

# A sign passes through these as the values do.
_ODD = (MOVING - {"Pad", "ScatterND"}) | RESIZES | {"Mul", "AveragePool", "GlobalAveragePool", "ReduceMean"}
# A layer, those of its channels that the activation reads, and whether it takes their shift as well as their scale.
Feeder = tuple[str, slice, bool]


def feeders(network: Network, activation: str) -> list[Feeder]:
    """The layers that can scale and shift its input, and nothing else. Empty if there are none."""
    source = network.activations[activation].source
    if activation in network.ends or not source.size:  # no later layer could take the offset that goes with a shift
        return []
    return _feeders(network, source, slice(None), True) or []


def _feeders(network: Network, tensor: Tensor, channels: slice, shifts: bool) -> list[Feeder] | None:
    node = tensor.producer
    if not node or not network.sole_reader(tensor.name):
        return None
    if tensor.name in network.free:
        return [(tensor.name, channels, shifts)]
    first, is_image = node.inputs[0], (tensor.rank or 0) > 2
    if not is_image or not first.shape or not tensor.shape:
        return None
    if node.op == "Add" and all(each.shape == tensor.shape for each in node.inputs):
        one, other = (_feeders(network, t, channels, shifts and not i) for i, t in enumerate(node.inputs))
        found = one + other if one and other else None
    elif node.op in RESIZES and first.shape[1] == tensor.shape[1]:
        found = _feeders(network, first, channels, shifts)
    elif node.op == "Split" and node.attrs.get("axis") == 1 and channels == slice(None):
        start = sum((each.shape or ())[1] or 0 for each in node.outputs[: node.outputs.index(tensor)])
        found = _feeders(network, first, slice(start, start + (tensor.shape[1] or 0)), shifts)
    else:
        return None
    return found if all(network.layers[name].channel_axis == 1 for name, _, _ in found or ()) else None


def folded(network: Network, variant: Variant) -> Variant:
    """The same function, with the scalings in the weights."""
    result = replace(variant, weights=(weights := dict(variant.weights)), scalings={})
    for activation, (scale, shift) in variant.scalings.items():
        for layer, channels, shifts in feeders(network, activation):
            old = network.weights(result, layer)
            scales, offsets = np.ones_like(old.bias), np.zeros_like(old.bias)
            scales[channels], offsets[channels] = scale, shift * shifts
            weights[layer] = old.scaled(scales, offsets)
    return result


def meets_biases(network: Network, activation: str) -> bool:
    """Whether each layer that it reaches is refitted, and so can make up for an offset."""
    return all(is_refitted(step) for step in _steps_after(network, [activation]) if step.node.op in WEIGHTED)


def _steps_after(network: Network, activations: Iterable[str]) -> list[Step]:
    """Up to and with the next layers and activations."""
    reached, steps = list(activations), dict[Step, None]()
    for name in reached:
        for step in (step for step in network.readers[name] if step not in steps):
            steps[step] = None
            if not step.layer and not step.activation:
                reached += [tensor.name for tensor in step.node.outputs]
    return list(steps)


def may_flip(network: Network, activation: str) -> bool:
    """Whether each layer that it reaches can undo a change of sign in any of its channels."""
    channels = (network.tensors[activation].shape or ())[network.channel_axis_of(activation)] or 0
    return flipped(network, {activation: np.random.default_rng(0).choice([-1, 1], channels)}) is not None


def flipped(network: Network, signs: Mapping[str, np.ndarray]) -> dict[str, Weights] | None:
    """The layers' weights when these activations' channels have these signs; None if no weights would do."""
    given: dict[Tensor, np.ndarray] = {}
    for name, values in signs.items():
        tensor, axis = network.tensors[name], network.channel_axis_of(name)
        given[tensor] = np.moveaxis(np.moveaxis(_ones(tensor), axis, -1) * values.astype(np.float32), -1, axis)
    steps = _steps_after(network, signs)
    between = [step for step in steps if not step.weights]
    if any(step.activation or step.node.op not in _ODD for step in between):
        return None
    passed = [tensor for step in between for tensor in step.node.outputs]
    if not all(tensor.size for tensor in passed):
        return None
    reached = {*signs, *(tensor.name for tensor in passed)}
    if any(name in network.ends or network.tensors[name].pins for name in reached):
        return None
    for step in (step for step in steps if step.node.op in ("Mul", "Concat")):
        given |= {tensor: _ones(tensor) for tensor in step.inputs if tensor.name not in reached}
    weights = {}
    for step in steps:
        if step.layer and step.weights:
            try:
                seen = np.moveaxis(np.sign(compute(step.layer.source, given)), step.layer.channel_axis, -1)
            except CannotEvaluate:
                return None
            rows, (kernel, bias) = seen.reshape(-1, seen.shape[-1]), step.weights
            if not (rows == rows[0]).all() or not rows[0].all():
                return None
            turned = step.layer.by_groups(kernel) * rows[0].reshape(step.layer.groups, 1, -1, 1)
            weights[step.name] = Weights(turned.reshape(kernel.shape).astype(np.float32), bias)
    return weights


def _ones(tensor: Tensor) -> np.ndarray:
    return np.ones([size or 1 for size in tensor.shape or ()], np.float32)
