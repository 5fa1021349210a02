"""The `--int8-friendly` stage of `fuse`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.fit.int8.balance import balanced_scales
from onnxrep.fit.int8.channels import FIXED, channel_classes, scalable
from onnxrep.fit.int8.harm import harms
from onnxrep.fit.int8.quantizer import is_quantized
from onnxrep.fit.samples import Samples, made_up_feeds
from onnxrep.fit.statistics import Range, measure_ranges
from onnxrep.graph import Node, Tensor, snapshot
from onnxrep.passes import equalize_channels, split_centre_taps
from onnxrep.runtime.feeds import Inputs
from onnxrep.runtime.runner import Runner, require_runnable
from onnxrep.stages.run import Run

MOST_SAMPLES = 256


def make_int8_friendly(run: Run) -> None:
    """Split off extreme centre taps, then equalize the channels."""
    model, data = run.model, run.options.calibrate
    if is_quantized(model):
        raise OnnxrepError("--int8-friendly prepares a float model, and this one is already quantized")
    samples = None
    if data is not None:
        from onnxrep.runtime.calibration import calibration_samples

        source = calibration_samples(data, model, crop=run.options.crop, resample=run.options.resample)
        samples = Samples.spread(source, MOST_SAMPLES, model.graph.inputs[0])
    run.apply([split_centre_taps])
    if split := run.driver.rewrites[split_centre_taps.name]:
        model.notes.append(f"For INT8, split the centre taps off {split} of the convolutions.")
    if run.select([equalize_channels]):
        _equalize(run, samples)


def _equalize(run: Run, samples: Samples | None) -> None:
    model = run.model
    classes = channel_classes(model.graph)
    free = [tensor for tensor, own in classes.items() if (own != FIXED).any()]
    touched = {node for tensor in free for node in (tensor.producer, *tensor.users)}
    layers = {node: layer for node in model.graph.nodes if node in touched and (layer := scalable(node))}
    if not layers:
        model.notes.append(
            "For INT8, found no channel to equalize: that takes float32 layers joined by ReLU or the like."
        )
        return
    run.check()  # while the inner tensors can still be compared with the source's
    tensors = list(dict.fromkeys([*free, *(end for layer in layers for end in (layer.inputs[0], layer.output))]))
    ranges = _ranges(run, tensors, samples)
    scales = balanced_scales([*layers.values()], classes, ranges, harms(model.graph, layers, ranges))
    run.driver.rename({tensor: model.tensor_names.fresh(f"{tensor.name}_equalized") for tensor in free})
    _rescale(run, {layer: (scales[classes[layer.inputs[0]]], scales[classes[layer.output]]) for layer in layers})
    otherwise = "noise; --calibrate DIR gives real ones" if run.options.input_data is None else "--input-data"
    source = f"{len(samples):,} samples" if samples else otherwise
    model.notes.append(f"For INT8, equalized the channels of {len(layers)} layers, by their ranges on {source}.")


def _ranges(run: Run, tensors: Sequence[Tensor], samples: Samples | None) -> dict[Tensor, Range]:
    model, options, names = run.model, run.options, [tensor.name for tensor in tensors]
    if samples:
        (source,) = model.graph.inputs
        return dict(zip(tensors, measure_ranges(model, names, samples.feeds(source), samples.batches(source)).values()))
    try:
        require_runnable(model)
        inputs = Inputs.for_model(model, options.test_input_shapes, options.input_data)
        feeds = list(made_up_feeds(Runner(snapshot(model), once=True), inputs))
        return dict(zip(tensors, measure_ranges(model, names, feeds, len(feeds)).values()))
    except OnnxrepError as error:
        advice = "give --calibrate DIR, or --skip equalize-channels"
        raise type(error)(
            f"--int8-friendly could not measure the model on made-up inputs ({advice}): {error}"
        ) from None


def _rescale(run: Run, scales: dict[Node, tuple[np.ndarray, np.ndarray]]) -> None:
    """All of the layers or none, since each undoes another's scales."""
    run.driver.run([equalize_channels], fitted={layer.output.name: each for layer, each in scales.items()})
    if run.driver.most_steps is None and (left := [layer for layer in scales if not layer.dead]):
        raise OnnxrepError(f"the scaled weights of {left[0].label!r} do not fit float32; pass --skip equalize-channels")
