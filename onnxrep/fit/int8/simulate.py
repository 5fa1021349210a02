"""`inspect --int8`: the error that 8-bit weights and activations cause, in all and layer by layer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import hypot

import numpy as np

from onnxrep.errors import CannotCheck, OnnxrepError
from onnxrep.fit.int8.centre_taps import centre_ratio
from onnxrep.fit.int8.layers import is_quantized, layers_of, rounded_tensors, rounded_weight
from onnxrep.fit.int8.ranges import Batches, measure_ranges
from onnxrep.fit.int8.rounding import Rounding
from onnxrep.fit.relu.drift import drift, undecoded_tensors
from onnxrep.graph import Model, Node, Tensor, load, snapshot
from onnxrep.graph.cost import macs
from onnxrep.progress import track

MOST_LAYERS = 500  # each is tried in the whole model, so the time grows with their square
MOST_MEASURED = 64  # samples
RANKING_MACS = 5e11
_MACS_A_NODE = 1e6  # what starting a node costs, in the same unit


@dataclass
class LayerError:
    """The error at the model's end when only that part of this layer is rounded."""

    node: str
    op: str
    weights_per_tensor: float
    weights_per_channel: float
    activations: float
    centre_ratio: float | None  # the largest tap of an identity branch over the largest other weight


@dataclass
class Int8Simulation:
    """Errors are the root-mean-square change of the outputs, before any decoding, over their spread."""

    per_tensor: float  # with every layer rounded
    per_channel: float  # the same, with a scale for each output channel of the weights
    layers: list[LayerError]  # the worst first
    calibrated_on: int  # samples
    measured_on: int
    notes: list[str] = field(default_factory=list)


def simulate_int8(model: Model, samples: Sequence[np.ndarray]) -> Int8Simulation:
    """Weights are rounded symmetrically, and activations between their extremes on the samples."""
    if is_quantized(model):
        raise OnnxrepError("--int8 simulates a float model, and this one is already quantized")
    model = load(snapshot(model), {"": (Batches(model, samples).size, *samples[0].shape)})
    layers = layers_of(model)
    if not 0 < len(layers) <= MOST_LAYERS:
        raise OnnxrepError(f"--int8 needs 1 to {MOST_LAYERS} layers with constant weights, and found {len(layers)}")
    owners, ends, calibration = rounded_tensors(layers), undecoded_tensors(model), Batches(model, samples)
    ranges = measure_ranges(model, [tensor.name for tensor in owners], calibration)
    measured = Batches(model, samples, _affordable(model, layers, calibration))
    feeds = list(measured)
    try:
        rounding = Rounding(model, layers, {tensor: ranges[tensor.name] for tensor in owners}, ends)
        expected = [rounding(feed, {}, ()) for feed in feeds]
    except CannotCheck as cause:
        raise CannotCheck(f"onnxruntime cannot run the simulation: {cause}") from None

    def error(weights: Mapping[Node, np.ndarray], activations: Collection[Tensor] = ()) -> float:
        return drift(zip(expected, (rounding(feed, weights, activations) for feed in feeds)), ends)

    ranked = [
        LayerError(
            layer.label,
            layer.op,
            weights_per_tensor=error({layer: rounded_weight(layer, per_channel=False)}),
            weights_per_channel=error({layer: rounded_weight(layer, per_channel=True)}),
            activations=error({}, {tensor for tensor, owner in owners.items() if owner is layer}),
            centre_ratio=centre_ratio(layer),
        )
        for layer in track(layers, "Rounding each layer")
    ]
    ranked.sort(key=lambda each: -hypot(each.weights_per_tensor, each.activations))
    per_tensor, per_channel = (error({n: rounded_weight(n, each) for n in layers}, owners) for each in (False, True))
    return Int8Simulation(per_tensor, per_channel, ranked, calibration.count, measured.count, _notes(model))


def _affordable(model: Model, layers: Sequence[Node], calibration: Batches) -> int:
    """How many samples to measure on: each runs three times for each layer."""
    a_run = sum(macs(layer) or 0 for layer in layers) + _MACS_A_NODE * len(model.graph.nodes)
    return min(MOST_MEASURED, max(1, int(RANKING_MACS / (3 * len(layers) * a_run))) * calibration.size)


def _notes(model: Model) -> list[str]:
    notes = []
    if any(node.op == "BatchNormalization" for node in model.graph.nodes):
        notes.append("The model still has BatchNormalization. To see what the deployed model loses, inspect it fused.")
    if model.functions or any(node.bodies for node in model.graph.nodes):
        notes.append("Layers inside If, Loop, Scan and local functions stay in float.")
    return notes
