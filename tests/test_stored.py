"""What users stored with a release opens, whole, with its meaning."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from detectors import ANCHORS, STRIDES, yolov5, yolov8
from graphs import Net, feed_for, fused, ops, run

import onnxrep
from onnxrep.graph import load
from onnxrep.heads import Head, decode
from onnxrep.runtime.pixels import Preprocessing
from onnxrep.targets.read import load_target, tomllib

STORED = Path(__file__).parent / "stored" / "151d300"
SOURCES = {
    "squared": yolov5,
    "exponential": lambda: yolov5(form="exponential", reach=(1.2, 1.1, 1.05)),
    "distribution": yolov8,
}


def stored(name):
    return onnx.load(STORED / f"{name}.onnx")


def metadata(model):
    entries = {entry.key: entry.value for entry in model.metadata_props}
    return entries | {"onnxrep": json.loads(entries["onnxrep"])}


@pytest.mark.parametrize("form", SOURCES)
def test_a_cut_head_decodes_as_its_source(form):
    model, source = stored(form), SOURCES[form]()
    head, feed = Head.recorded(load(model)), feed_for(source)
    assert (head.form, tuple(level.stride for level in head.levels)) == (form, STRIDES)
    rows = run(source, feed)[0][0]
    rows = np.insert(rows.T, 4, 1, axis=1) if form == "distribution" else rows
    boxes, scores = decode(head, {name: value[0] for name, value in zip(head.outputs, run(model, feed))})
    np.testing.assert_allclose((boxes[:, :2] + boxes[:, 2:]) / 2, rows[:, :2], atol=1e-2)
    np.testing.assert_allclose(boxes[:, 2:] - boxes[:, :2], rows[:, 2:4], atol=1e-2, rtol=1e-4)
    np.testing.assert_allclose(scores, rows[:, 4:5] * rows[:, 5:], atol=1e-5)


@pytest.mark.parametrize("form", SOURCES)
def test_a_head_is_recorded_as_it_was(form):
    entry = metadata(stored(form))["onnxrep"]["head"]
    assert json.loads(json.dumps(Head.recorded(load(stored(form))).to_record())) == entry
    assert metadata(fused(stored(form), cut_head=True)[0])["onnxrep"]["head"] == entry


def test_anchors_and_class_names_survive():
    result, _ = fused(stored("squared"))
    head = Head.recorded(load(result))
    assert head.names == ("cat", "dög", 'a "b"') and np.array_equal([level.anchors for level in head.levels], ANCHORS)
    assert metadata(result)["names"] == metadata(stored("squared"))["names"]


def test_folded_preprocessing_is_known_and_not_folded_twice():
    model, steps = stored("preprocessed"), {"mean": (124, 116, 104), "std": (58, 57, 59), "swap_rb": True}
    result, _ = fused(model, **steps)
    assert Preprocessing.recorded(load(model)) == Preprocessing.recorded(load(result))
    assert Preprocessing.recorded(load(model)) == Preprocessing(**steps, pixel_range=255)
    with pytest.raises(onnxrep.OnnxrepError, match="already holds other preprocessing"):
        onnxrep.fuse(model, mean=128)


@pytest.mark.parametrize("name", ["lowered", "int8", "drift"])
def test_kept_tensors_stay_kept(name):
    model = stored(name)
    result, _ = fused(model)
    assert ops(result) == ops(model)
    assert set(metadata(result)["onnxrep"]["kept"]) == set(metadata(model)["onnxrep"]["kept"]) != set()


@pytest.mark.parametrize("name", ["lowered", "int8"])
def test_it_is_the_record_that_keeps_them_from_merging(name):
    model = stored(name)
    del model.metadata_props[:]
    assert ops(fused(model)[0]).total() < ops(model).total()


def test_an_activation_that_max_drift_kept_is_not_swapped():
    model = stored("drift")
    assert ops(onnxrep.fuse(model, relu=True, max_drift=np.inf)[0])["Sigmoid"] == 1
    del model.metadata_props[:]
    assert ops(onnxrep.fuse(model, relu=True, max_drift=np.inf)[0])["Sigmoid"] == 0


def test_a_target_file_keeps_every_key():
    target, written = load_target(STORED / "chip.toml"), tomllib.loads((STORED / "chip.toml").read_text())
    assert (target.description, target.allow_unlisted) == (written["description"], True)
    assert written["limits"].items() <= target.limits.items()
    for op, entry in written["operators"].items():
        if isinstance(entry, dict):
            assert entry.items() <= target.constraints(op).items()
        else:
            assert (target.constraints(op) is not None) == (entry is True)


def test_a_target_file_objects_as_it_did():
    net = Net()
    x = net.Tanh(net.Erf(net.conv(net.conv(net.x, kernel=5), kernel=7)))
    (result,) = onnxrep.inspect(net.model(net.Resize(x, "", np.float32([1, 1, 2, 2]))), target=STORED / "chip.toml")
    assert [each.op for each in result.illegal] == ["Conv", "Tanh", "Resize"]
    assert "fall back to the CPU" in result.illegal[2].reason
