"""`inspect --int8`: the error that 8-bit weights and activations cause, in all and layer by layer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import hypot

import numpy as np

from onnxrep.errors import CannotCheck, OnnxrepError
from onnxrep.fit.drift import undecoded_tensors
from onnxrep.fit.int8.centre_taps import centre_ratio
from onnxrep.fit.int8.quantizer import is_quantized, rounded_kernel, rounded_tensors, step_of
from onnxrep.fit.network import Network, Variant
from onnxrep.fit.samples import Samples
from onnxrep.fit.sensitivity import Trial
from onnxrep.fit.statistics import measure_ranges
from onnxrep.graph import Model, Tensor
from onnxrep.graph.cost import macs
from onnxrep.ops.linear import Linear
from onnxrep.progress import track

MOST_LAYERS = 500  # each is tried in the whole model, so the time grows with their square
MOST_CALIBRATED, MOST_MEASURED = 512, 64  # samples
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
    network = Network(model, samples[0].shape, undecoded_tensors(model))
    layers, source = list(network.layers.values()), network.input
    if not 0 < len(layers) <= MOST_LAYERS:
        raise OnnxrepError(f"--int8 needs 1 to {MOST_LAYERS} layers with constant weights, and found {len(layers)}")
    owners = rounded_tensors(layers)
    calibration, measured = (Samples.spread(samples, n, source) for n in (MOST_CALIBRATED, _affordable(network)))
    names = [tensor.name for tensor in owners]
    ranges = measure_ranges(network.model, names, calibration.feeds(source), calibration.batches(source))
    try:
        trial = Trial(network, measured.feeds(source))
    except CannotCheck as cause:
        raise CannotCheck(f"onnxruntime cannot run the simulation: {cause}") from None

    def error(rounded: Sequence[Linear], per_channel: bool = False, tensors: Iterable[Tensor] = ()) -> float:
        kernels = {layer.output.name: rounded_kernel(layer, per_channel) for layer in rounded}
        return trial(Variant(kernels=kernels, grids={each.name: step_of(each, ranges[each.name]) for each in tensors}))

    ranked = [
        LayerError(
            layer.node.label,
            layer.node.op,
            weights_per_tensor=error([layer]),
            weights_per_channel=error([layer], per_channel=True),
            activations=error([], tensors=(tensor for tensor, owner in owners.items() if owner is layer)),
            centre_ratio=centre_ratio(layer.node),
        )
        for layer in track(layers, "Rounding each layer")
    ]
    ranked.sort(key=lambda each: -hypot(each.weights_per_tensor, each.activations))
    per_tensor, per_channel = (error(layers, each, owners) for each in (False, True))
    return Int8Simulation(per_tensor, per_channel, ranked, len(calibration), len(measured), _notes(network.model))


def _affordable(network: Network) -> int:
    """How many samples to measure on: each runs three times for each layer."""
    layers = network.layers.values()
    a_run = sum(macs(layer.node) or 0 for layer in layers) + _MACS_A_NODE * len(network.model.graph.nodes)
    return min(MOST_MEASURED, max(1, int(RANKING_MACS / (3 * len(layers) * a_run))) * network.batch)


def _notes(model: Model) -> list[str]:
    notes = []
    if any(node.op == "BatchNormalization" for node in model.graph.nodes):
        notes.append("The model still has BatchNormalization. To see what the deployed model loses, inspect it fused.")
    if model.functions or any(node.bodies for node in model.graph.nodes):
        notes.append("Layers inside If, Loop, Scan and local functions stay in float.")
    return notes
