import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from detectors import (
    ANCHORS,
    CLASSES,
    STRIDES,
    anchor_free,
    anchored,
    bare,
    boxes_and_scores,
    features,
    image_net,
    named,
    with_nms,
    yolov5,
    yolov8,
)
from graphs import Net, feed_for, ops, run

import onnxrep
from onnxrep import OnnxrepError
from onnxrep.graph import load, snapshot
from onnxrep.heads import Head, decode, head_tensors

SAMPLE = Path(__file__).parents[1] / "samples" / "yolov5_repvgg" / "detector.onnx"
LISTED = ",".join(map(str, ANCHORS.ravel()))


def cut(source, **options):
    model, report = onnxrep.fuse(source, cut_head=True, **options)
    return model, Head.recorded(load(model)), report


def outputs(model):
    return [info.name for info in model.graph.output]


def assert_anchors(head, form="squared"):
    assert (head.form, head.classes) == (form, CLASSES)
    assert tuple(level.stride for level in head.levels) == STRIDES
    assert np.array_equal([level.anchors for level in head.levels], ANCHORS)


def assert_decodes_alike(source, model, head):
    feed = feed_for(source)
    rows = run(source, feed)[0][0]
    rows = rows if head.levels[0].anchors else np.insert(rows.T, 4, 1, axis=1)
    boxes, scores = decode(head, {name: value[0] for name, value in zip(outputs(model), run(model, feed))})
    np.testing.assert_allclose((boxes[:, :2] + boxes[:, 2:]) / 2, rows[:, :2], atol=1e-2)
    np.testing.assert_allclose(boxes[:, 2:] - boxes[:, :2], rows[:, 2:4], atol=1e-2, rtol=1e-4)
    np.testing.assert_allclose(scores, rows[:, 4:5] * rows[:, 5:], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"implicit": True},
        {"batch": 2},
        {"batch": "N"},
        {"form": "exponential", "reach": (1, 1, 1)},
        {"form": "exponential", "reach": (1.2, 1.1, 1.05)},
    ],
    ids=str,
)
def test_anchored_heads(options):
    source = yolov5(**options)
    model, head, _ = cut(source)
    assert_anchors(head, options.get("form", "squared"))
    assert tuple(level.reach for level in head.levels) == options.get("reach", (2, 2, 2))
    assert [node.op_type for node in model.graph.node if node.output[0] in head.outputs] == ["Conv"] * 3
    assert_decodes_alike(source, model, head)


@pytest.mark.parametrize(
    "options", [{}, {"joined": False}, {"bins": 17}, {"bins": 1}, {"classes": 64}, {"classes": 1}], ids=str
)
def test_anchor_free_heads(options):
    source = yolov8(**options)
    model, head, _ = cut(source)
    assert (head.form, head.bins, head.classes) == ("distribution", options.get("bins", 16), options.get("classes", 3))
    assert len(outputs(model)) == 6 and set(ops(model)) == {"Conv", "Sigmoid", "Mul"}
    assert_decodes_alike(source, model, head)


def darknet_outputs(net, levels):
    boxes, scores = boxes_and_scores(net, net.Concat(*levels, axis=1))
    return net.Unsqueeze(net.Div(boxes, np.array([96.0, 64] * 2)), [2]), scores


ENDINGS = {
    "coarsest first": lambda net, levels: [net.Concat(*levels[::-1], axis=1)],
    "an output for each level": lambda net, levels: levels,
    "transposed": lambda net, levels: [net.Transpose(net.Concat(*levels, axis=1), perm=[0, 2, 1])],
    "relative corners beside scores": darknet_outputs,
    "NMS": lambda net, levels: [with_nms(net, net.Concat(*levels, axis=1))],
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("by_cell", [False, True])
def test_any_arrangement_of_the_decoded_rows(ending, by_cell):
    net = image_net()
    maps, levels = anchored(net, by_cell=by_cell)
    model, head, report = cut(net.model(*ENDINGS[ending](net, levels)))
    assert_anchors(head)
    assert outputs(model) == maps and not report.warnings


def test_a_plugin_after_the_decoder_is_cut_off():
    net = image_net()
    maps, levels = anchored(net)
    source = net.model(*boxes_and_scores(net, net.Concat(*levels, axis=1)))
    source.graph.node.append(onnx.helper.make_node("EfficientNMS_TRT", outputs(source), ["kept"], domain="TRT"))
    source.opset_import.add(domain="TRT", version=1)
    source.graph.output.pop()
    source.graph.output[0].name = "kept"
    assert outputs(cut(source)[0]) == maps


def test_half_precision():
    assert_anchors(cut(yolov5(dtype=np.float16))[1])


def test_a_grid_that_follows_a_dynamic_input():
    net = Net((1, 3, "H", "W"))
    raw = net.conv(net.x, 3, 7, 8, strides=[8, 8], pads=[0] * 4)
    height, width = (net.Cast(net.Gather(net.Shape(raw), axis), to=1) for axis in (2, 3))
    x, y, wh, scores = net.Split(net.Sigmoid(raw), [1, 1, 2, 3], axis=1, outputs=4)
    steps = net.Range(0.0, width, 1.0), net.Unsqueeze(net.Range(0.0, height, 1.0), [1])
    xy = [net.Mul(net.Add(net.Sub(net.Mul(t, 2.0), 0.5), step), 8.0) for t, step in zip((x, y), steps)]
    wh = net.Mul(net.Mul(wh, wh), np.array([40.0, 52]).reshape(2, 1, 1))
    model, head, _ = cut(net.model(net.Reshape(net.Concat(*xy, wh, scores, axis=1), [1, 7, -1])))
    assert (head.levels[0].stride, head.levels[0].anchors, head.classes) == (8, ((10, 13),), 2)
    assert ops(model) == {"Conv": 1} and model.graph.input[0].type.tensor_type.shape.dim[2].dim_param == "H"


def test_the_sample_loses_its_auxiliary_heads():
    model, head, report = cut(SAMPLE, verify=False)
    assert [level.stride for level in head.levels] == [8, 16, 32, 64] and len(head.names) == head.classes == 10
    assert outputs(model) == head.outputs and "aux0, aux1, aux2, aux3" in " ".join(report.notes)
    assert_decodes_alike(onnx.load(SAMPLE), model, head)


def test_what_is_no_part_of_the_head_stays():
    net = image_net()
    maps, decoded = anchor_free(net)
    extras = [net.conv(x, 4, CLASSES, 1) for _, x in features(net)]
    coefficients = net.Concat(*(net.Reshape(each, [0, 0, -1]) for each in extras), axis=2)
    masks = net.Relu(net.conv(net.x, 3, 2))
    model, head, report = cut(net.model(net.Concat(decoded, coefficients, axis=1), masks))
    assert head.outputs == maps and outputs(model) == [*maps, *extras, masks] and masks in report.warnings[0]


def test_two_decoded_heads_need_a_choice():
    net = image_net()
    (_, first), (maps, second) = anchor_free(net), anchor_free(net)
    with pytest.raises(OnnxrepError, match="more than one head.*--outputs"):
        cut(net.model(first, second))
    assert outputs(cut(net.model(first, second), outputs=[second])[0]) == maps


@pytest.mark.parametrize("fault", ["shifted grid", "softmax", "squared scores", "one cell", "classifier", "one map"])
def test_what_would_decode_differently_is_refused(fault):
    net = image_net()
    scores = {"softmax": lambda x: net.Softmax(x, axis=-1), "squared scores": lambda x: net.Mul(x, x)}
    if fault == "one cell":
        x = net.conv(net.GlobalAveragePool(net.x), 3, 8, 1)
        output = net.Mul(net.Sigmoid(x), net.Sigmoid(net.conv(x, 8, 8, 1)))
    elif fault in ("classifier", "one map"):
        output = net.conv(net.x, 3, 8, strides=[8, 8])
        output = net.Flatten(net.GlobalAveragePool(output)) if fault == "classifier" else output
    else:
        output = net.Concat(*anchored(net, shift=0.1 * (fault == "shifted grid"), score=scores.get(fault))[1], axis=1)
    with pytest.raises(OnnxrepError, match="found no"):
        cut(net.model(output))
    assert head_tensors(load(net.model(output))) is None


@pytest.mark.parametrize(
    "given", [LISTED, str(ANCHORS.tolist()), ANCHORS.tolist(), f"EXP: {LISTED.replace(',', '  ')}"]
)
def test_a_bare_head_takes_its_anchors_from_the_user(given):
    assert_anchors(cut(bare(), anchors=given)[1], "exponential" if "EXP" in given else "squared")


def test_a_bare_head_without_anchors_is_cut_but_not_recorded():
    net = image_net()
    maps = [net.conv(x, 4, 16, 1) for _, x in features(net)]
    views = [net.Sigmoid(net.Reshape(raw, [1, 2, 8, 64 // stride, -1])) for raw, stride in zip(maps, STRIDES)]
    model, head, report = cut(net.model(*views[::-1]))
    assert outputs(model) == maps and head is None and "--anchors" in report.warnings[0]
    assert_anchors(cut(model, anchors=LISTED)[1])
    assert "finest level first" in cut(model, anchors=ANCHORS[::-1].ravel())[2].warnings[0]
    with pytest.raises(OnnxrepError, match="do not fit"):
        cut(net.model(*views), anchors="1,2,3,4,5,6")


def test_a_bare_anchor_free_head():
    net = image_net()
    pairs = [(net.conv(x, 4, 64, 1), net.conv(x, 4, 4, 1)) for _, x in features(net)]
    _, head, _ = cut(net.model(*(net.Concat(*pair, axis=1) for pair in pairs)))
    assert ([level.outputs for level in head.levels], head.bins, head.classes) == (pairs, 16, 4)


@pytest.mark.parametrize(
    ("build", "anchors", "cause"),
    [
        (bare, "1,2,3", "pairs of a width"),
        (bare, "a,b", "pairs of a width"),
        (bare, "0,1,2,3,4,nan", "pairs of a width"),
        (bare, "1,2,3,4", "do not fit 3 levels"),
        (bare, ",".join("1" * 18), "do not fit 3 levels"),
        (yolov5, ",".join("1" * 12), "model's own, which are 6,9,14.5"),
        (yolov8, LISTED, "anchor-free"),
    ],
)
def test_anchors_that_cannot_be_right(cli, build, anchors, cause):
    ran = cli("fuse", build(), "out.onnx", "--cut-head", "--anchors", anchors)
    assert ran.status == 2 and cause in ran.err and not Path("out.onnx").exists()


@pytest.mark.parametrize("build", [yolov5, yolov8])
def test_a_second_cut_changes_nothing(build):
    once = cut(named(build(), ["a", "b", "c"]))[0]
    assert cut(once)[0] == once


@pytest.mark.parametrize("build", [yolov5, yolov8])
def test_a_model_that_was_fused_first(build):
    assert_decodes_alike(build(), *cut(onnxrep.fuse(build()).model)[:2])


def test_head_tensors_edits_nothing():
    net = image_net()
    maps, levels = anchored(net, implicit=True)
    model = load(net.model(net.Concat(*levels, axis=1)))
    before = snapshot(model).to_proto()
    assert [tensor.name for tensor in head_tensors(model)] == maps
    assert snapshot(model).to_proto() == before


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("{0: 'cat', 2: \"it's\", 1: '犬'}", ("cat", "犬", "it's")),
        ('{"0": "a", "1": "b", "2": "c"}', ("a", "b", "c")),
        ("['a', 'b']", ()),
        ("print('a')", ()),
    ],
)
def test_class_names(text, names):
    _, head, report = cut(named(yolov8(), text))
    assert head.names == names and bool(report.warnings) == (not names)


@pytest.mark.parametrize(
    "damage",
    [
        lambda head: head.pop("levels"),
        lambda head: head.update(levels=[]),
        lambda head: head.update(form="other"),
        lambda head: head.update(classes=4),
        lambda head: head.update(names="abc"),
        lambda head: head["levels"][0].update(stride="8; int x"),
        lambda head: head["levels"][0].update(outputs=["gone"]),
        lambda head: head["levels"][0].update(anchors=[[1, 2], [3, float("nan")]]),
    ],
)
def test_a_damaged_record(damage):
    model = cut(yolov5(), verify=False)[0]
    record = json.loads(model.metadata_props[0].value)
    damage(record["head"])
    model.metadata_props[0].value = json.dumps(record)
    with pytest.raises(OnnxrepError, match="head in the model's metadata"):
        Head.recorded(load(model))


def test_a_classifier_is_not_told_to_cut_at_its_last_convolution():
    net = image_net()
    source = net.model(net.Flatten(net.GlobalAveragePool(net.conv(net.x, 3, strides=[2, 2]))))
    with pytest.raises(OnnxrepError, match="does not end in convolutions"):
        onnxrep.fuse(source, cut_head=True)
