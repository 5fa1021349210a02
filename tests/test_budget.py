"""`--max-loss` and `--speed-up`. Most run for a chip, whose estimate of time is the same on any machine."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net, assert_same, ops, run
from PIL import Image
from test_low_rank import kernels, low_rank

import onnxrep
from onnxrep.budget.frames import Frames
from onnxrep.errors import OnnxrepError, TooMuchDrift
from onnxrep.fit.loss import expected_ap50
from onnxrep.graph import load
from onnxrep.heads.boxes import Boxes
from onnxrep.runtime.images import ImageInput, ImageSamples

SAMPLE = Path(__file__).parents[1] / "samples/yolov5_repvgg"
SIZES_ONLY = {"skip": ["swap-to-relu", "remove-channels", "reduce-rank"]}


@pytest.fixture(scope="module")
def detector():
    return onnxrep.fuse(SAMPLE / "detector.onnx", cut_head=True, input_shapes={"": [1, 3, 256, 256]}).model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Pairs of the sample's scenes, side by side, with their labels as COCO's."""
    folder = tmp_path_factory.mktemp("wide")
    source = json.loads((SAMPLE / "scenes/annotations.json").read_text())
    scenes = [np.asarray(Image.open(SAMPLE / "scenes" / each["file_name"])) for each in source["images"]]
    images, boxes = [], []
    for index, pair in enumerate(list(permutations(range(8), 2))[:40]):
        Image.fromarray(np.hstack([scenes[each] for each in pair])).save(folder / f"{index}.png", compress_level=1)
        images.append({"id": index, "file_name": f"{index}.png", "width": 256, "height": 128})
        for each in (each for each in source["annotations"] if each["image_id"] - 1 in pair):
            x, *rest = each["bbox"]
            place = [x + 128 * pair.index(each["image_id"] - 1), *rest]
            boxes.append(each | {"id": len(boxes), "image_id": index, "bbox": place})
    (folder / "labels.json").write_text(json.dumps(source | {"images": images, "annotations": boxes}))
    return folder


def sides(model):
    return [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]]


def widths(model):
    return [shape[0] for shape in kernels(model)]


def test_a_wide_camera_gets_a_wide_input_and_keeps_its_accuracy(cli, detector, wide):
    flags = ("--target", "rk3588", "--calibrate", wide, "--max-loss", 5, "--html", "page.html")
    status, out, _ = cli("fuse", detector, "fast.onnx", *flags)
    result = onnx.load("fast.onnx")
    assert status == 0 and sides(result) == [128, 256]
    assert load(result).record["original_size"] == [256, 256]
    assert "the images' shape, 256x128" in out and "estimated for rk3588" in out and "fed at 256x128" in out
    assert widths(result) == widths(onnxrep.fuse(detector, target="rk3588").model)
    assert "small boxes" in out and Path("page.html").read_text().count("<circle") >= 2
    before, after = (each.metrics["ap50"] for each in onnxrep.evaluate([detector, result], wide / "labels.json"))
    assert before > 0.7 and after > before - 0.04


def test_a_size_alone_gives_what_input_shape_gives(detector, wide):
    result, report = onnxrep.fuse(detector, target="rk3588", calibrate=wide, max_loss=5, **SIZES_ONLY)
    assert_same(onnxrep.fuse(detector, target="rk3588", input_shapes={"": [1, 3, *sides(result)]}).model, result)
    chosen = report.trade.chosen
    assert chosen.size == sides(result) and chosen.speed_up > 1.1 and chosen.loss + chosen.error <= 5
    assert all(each.loss + each.error > 5 for each in report.trade.tried if each.speed_up > 1.03 * chosen.speed_up)


def test_labels_give_the_loss_that_eval_gives(detector, wide):
    options = {"target": "rk3588", "calibrate": wide, "data": wide / "labels.json", **SIZES_ONLY}
    result, report = onnxrep.fuse(detector, max_loss=100, **options)
    before, after = (each.metrics["ap50"] for each in onnxrep.evaluate([detector, result], wide / "labels.json"))
    assert before - after > 0.1 and report.trade.chosen.loss == pytest.approx(100 * (before - after), abs=3)
    assert "40 labelled images" in report.trade.measure and any("flatters" in each for each in report.warnings)


def test_only_the_chosen_classes_count(detector, wide):
    options = {"target": "rk3588", "calibrate": wide, "data": wide / "labels.json", "classes": ["bag", "dress"]}
    result, report = onnxrep.fuse(detector, max_loss=100, **options, **SIZES_ONLY)
    scores = onnxrep.evaluate([detector, result], wide / "labels.json", classes=["bag", "dress"])
    real = 100 * (scores[0].metrics["ap50"] - scores[1].metrics["ap50"])
    assert report.trade.chosen.loss == pytest.approx(real, abs=3)


def test_a_speed_is_reached_with_the_least_loss_or_refused(cli, detector, wide):
    trade = onnxrep.fuse(detector, target="rk3588", calibrate=wide, speed_up=1.1, **SIZES_ONLY).report.trade
    assert trade.chosen.size == [128, 256] and trade.chosen.speed_up >= 1.1
    flags = ("--target", "rk3588", "--calibrate", wide, "--speed-up", 90, "--skip", ",".join(SIZES_ONLY["skip"]))
    status, out, err = cli("fuse", detector, "out.onnx", *flags)
    assert status == 4 and "reaches --speed-up 90" in err and "Tried" in out and not Path("out.onnx").exists()


def test_the_interface_that_was_asked_for_stays(detector, wide):
    options = {"nms": True, "input_type": "uint8", "input_layout": "nhwc", "std": 255, "pixel_range": 255, **SIZES_ONLY}
    result, report = onnxrep.fuse(detector, target="onnxruntime", calibrate=wide, max_loss=5, **options)
    assert report.inputs[0].shape == (1, 128, 256, 3) and "NonMaxSuppression" in ops(result)
    assert report.trade.original_ms > 0 and "measured in onnxruntime" in report.trade.timed


def samples(count=200, side=24):
    """Smooth, as photographs are."""
    coarse = np.random.default_rng(0).normal(size=(count, 3, 3, 3)).astype(np.float32)
    planes = [[Image.fromarray(plane).resize((side, side), Image.BILINEAR) for plane in each] for each in coarse]
    return np.array([[np.asarray(plane) for plane in each] for each in planes])


def classifier(repeats=1, activation=Net.silu, shape=(1, 3, 24, 24), rank=None):
    """Its first two layers have each of their channels so many times. The second may have a low rank."""
    net, x = (net := Net(shape)), net.x
    for reads in (3, 64):
        kernel = np.tile(net.normal(64 // repeats, reads, 3, 3), (repeats, 1, 1, 1)) / np.sqrt(4 * reads)
        kernel = low_rank(net, 64, 64, 3, 3, rank) if rank and reads == 64 else kernel
        x = activation(net, net.Conv(x, kernel, pads=[1] * 4))
    features = net.Flatten(net.GlobalAveragePool(net.conv(x, 64, 16)))
    pooled = np.concatenate([run(net.model(features), {"x": each[None]})[0] for each in samples(32, shape[2] or 24)])
    weights = 4 * net.normal(16, 10) / pooled.std(0)[:, None]
    return net.model(net.Gemm(features, weights, -pooled.mean(0) @ weights))


def changed(first, second, side=24):
    unseen = samples(260, side)[200:, None]
    return np.mean([run(first, {"x": x})[0].argmax() != run(second, {"x": x})[0].argmax() for x in unseen])


FIXED = {"target": "rk3588", "input_shapes": {"": [1, 3, 24, 24]}, "calibrate": samples()}


def test_channels_that_others_repeat_are_removed():
    source = classifier(repeats=2)
    result, report = onnxrep.fuse(source, max_loss=3, skip=["swap-to-relu", "reduce-rank"], **FIXED)
    assert max(widths(result)) <= 32 and sides(result) == [24, 24] and changed(source, result) <= 0.05
    assert "fewer channels in 2 layers" in report.trade.steps[0].change and report.check.passed


@pytest.fixture
def plain_chip(tmp_path):
    """Its time is that of the arithmetic, and a SiLU is dear."""
    (chip := tmp_path / "plain.toml").write_text(
        "allow_unlisted = true\n[costs.activations]\nRelu = 0\nSigmoid = 100\n"
    )
    return FIXED | {"target": chip}


def test_a_layer_of_low_rank_is_split_unless_that_is_forbidden(plain_chip):
    source, skip = classifier(rank=16), ["swap-to-relu", "remove-channels"]
    result, report = onnxrep.fuse(source, max_loss=0.2, skip=skip, **plain_chip)
    assert kernels(result)[1:3] == [(16, 64, 3, 1), (64, 16, 1, 3)] and changed(source, result) <= 0.05
    assert "a lower rank" in report.trade.steps[0].change and report.trade.chosen.speed_up > 1.5
    assert kernels(onnxrep.fuse(result).model) == kernels(result)
    assert_same(source, onnxrep.fuse(source, max_loss=0.2, skip=[*skip, "reduce-rank"], **plain_chip).model)


def test_a_last_layer_keeps_its_rank(plain_chip):
    net = Net((1, 3, 24, 24))
    source = net.model(net.Conv(net.Relu(net.conv(net.x, 3, 64)), low_rank(net, 64, 64, 3, 3, 16)))
    result = onnxrep.fuse(source, max_loss=5, skip=["remove-channels"], **plain_chip).model
    assert kernels(result) == kernels(source)


def test_rank_channels_and_relus_are_fitted_together(plain_chip):
    source = classifier(repeats=2, rank=16)
    result, report = onnxrep.fuse(source, max_loss=20, **plain_chip)
    (step,), (first, down, across, *_) = report.trade.steps, kernels(result)
    assert all(words in step.change for words in ("ReLU", "fewer channels", "a lower rank")) and "Relu" in ops(result)
    assert down == (16, first[0], 3, 1) and first[0] <= 32 and across[1:] == (16, 1, 3)
    assert changed(source, result) < 0.2


def test_a_speed_is_reached_by_a_fit_where_the_size_is_fixed(plain_chip):
    source = classifier(rank=32)
    result, report = onnxrep.fuse(source, speed_up=1.4, **plain_chip)
    assert report.trade.chosen.speed_up >= 1.4 and report.trade.chosen.loss < 0.3 and changed(source, result) < 0.02


def test_with_nothing_to_spare_nothing_changes():
    source = classifier()
    result, report = onnxrep.fuse(source, max_loss=0, **FIXED)
    assert_same(source, result)
    assert report.trade.steps == [] and len(report.trade.tried) > 1


def test_relu_is_taken_only_where_the_target_gains(tmp_path):
    (chip := tmp_path / "chip.toml").write_text('extends = "rk3588"\n[costs.activations]\nRelu = 1\nSigmoid = 9000\n')
    source, options = classifier(repeats=2), FIXED | {"max_loss": 30}
    result = onnxrep.fuse(source, **options | {"target": chip}).model
    assert ops(result) == ops(result) | {"Relu": 2} and max(widths(result)) < 64 and changed(source, result) < 0.3
    chip.write_text('extends = "rk3588"\n[costs.activations]\nRelu = 1\nSigmoid = 1.01\nSwish = 1.01\n')
    result, report = onnxrep.fuse(source, **options | {"target": chip})
    assert "Relu" not in ops(result) and any("ReLU was not tried" in each for each in report.notes)


def test_an_array_is_resampled_and_a_dynamic_batch_stays():
    source = classifier(activation=lambda net, x: net.Relu(x), shape=("N", 3, 24, 24))
    result, _ = onnxrep.fuse(source, target="tensorrt", calibrate=samples(), max_loss=20, **SIZES_ONLY)
    height, width = sides(result)
    assert height == width < 24 and run(result, {"x": samples(3, height)})[0].shape == (3, 10)


def test_8_bits_count_towards_the_bound():
    options = FIXED | {"target": "onnxruntime", "skip": ["swap-to-relu"]}
    found = onnxrep.quantize(classifier(repeats=2), max_loss=5, **options)
    steps, chosen = found.report.trade.steps, found.report.trade.chosen
    assert "QuantizeLinear" in ops(found.model) and steps[-1].change == "8 bits"
    assert chosen.loss == pytest.approx(sum(each.loss for each in steps))
    net = Net((1, 3, 24, 24))  # one large output takes all of the steps
    source = net.model(net.Add(net.conv(net.x, 3, 4), np.array([1e3, 0, 0, 0]).reshape(4, 1, 1)))
    with pytest.raises(TooMuchDrift, match="8 bits lose"):
        onnxrep.quantize(source, max_loss=0.01, **options)


def test_fuse_judges_8_bits_in_simulation():
    result, report = onnxrep.fuse(classifier(repeats=2), max_loss=8, int8=True, skip=["swap-to-relu"], **FIXED)
    assert "QuantizeLinear" not in ops(result) and report.trade.steps[-1].change == "8 bits"


@pytest.mark.parametrize("runtime", ["openvino", "ncnn"])
def test_each_runtime_times_its_own_candidates(runtime):
    pytest.importorskip(runtime)
    source = classifier(activation=lambda net, x: net.Relu(x), shape=(1, 3, 48, 48))
    result, report = onnxrep.fuse(source, target=runtime, calibrate=samples(40, 48), speed_up=1.1, **SIZES_ONLY)
    assert sides(result)[0] < 48 and f"measured in {runtime}" in report.trade.timed


def test_rknn_builds_the_chosen_size_in_int8(toolkit, detector, wide, tmp_path):
    built = onnxrep.export_rknn(
        detector, tmp_path / "a.rknn", target="rk3588", calibrate=wide, max_loss=8, **SIZES_ONLY
    )
    trade = built.report.trade
    assert built.precision == "int8" and trade.chosen.size == [128, 256] and built.agreement.value > 0.9
    assert built.estimated_milliseconds == pytest.approx(trade.original_ms / trade.chosen.speed_up)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": None}, "needs the --target"),
        ({"calibrate": None}, "needs --calibrate"),
        ({"calibrate": samples(20)}, "at least 32"),
        ({"speed_up": 2}, "give one of them"),
        ({"max_loss": -1}, "zero or more"),
        ({"max_loss": None, "speed_up": 0.5}, "above 1"),
        ({"relu": True}, "leave out --relu"),
        ({"data": "labels.json"}, "must be a folder"),
        ({"max_loss": None, "data": "labels.json"}, "--data has no effect"),
    ],
)
def test_bad_requests_are_named(options, words):
    with pytest.raises(OnnxrepError, match=words):
        onnxrep.fuse(classifier(), **FIXED | {"max_loss": 1} | options)


def test_sizes_follow_the_shape_of_the_images(tmp_path):
    Image.new("RGB", (1920, 1080)).save(path := tmp_path / "frame.png")
    net = Net((1, 3, 640, 640))
    form = ImageInput.of(load(net.model(net.Relu(net.x))))
    for fit, expected in (("letterbox", [(384, 640), (352, 640)]), ("crop", [(608, 608), (576, 576)])):
        frames = Frames(ImageSamples([path], form, fit), 0)
        assert [first := frames.next_smaller((640, 640), 32), frames.next_smaller(first, 32)] == expected


@pytest.mark.parametrize("size", [None, (48, 64)])
@pytest.mark.parametrize("fit", ["letterbox", "stretch", None])
def test_each_view_knows_where_its_photograph_lies(tmp_path, fit, size):
    pixels = np.zeros((120, 200, 3), np.uint8)
    pixels[30:50, 120:160, 0] = 255
    Image.fromarray(pixels).save(path := tmp_path / "frame.png")
    net = Net((1, 3, 96, 96))
    form = ImageInput.of(load(net.model(net.Relu(net.x))))
    frames = Frames(ImageSamples([path], form, fit) if fit else [np.float32(pixels).transpose(2, 0, 1)], 0)
    views = list(frames.views(0, size, 4))
    assert len({each.sample.tobytes() for each in views}) == 4
    np.testing.assert_array_equal(views[0].sample, frames.at(size)[0])
    for sample, (across, down, left, top), _ in views:
        red = sample[0] - sample[1]
        y, x = ((np.indices(red.shape) + 0.5) * red).sum((1, 2)) / red.sum()
        assert [(x - left) / across, (y - top) / down] == pytest.approx([140, 40], abs=0.3)


def test_a_probable_label_counts_by_its_chance():
    corners = np.array([[0.0, 0, 10, 10], [20, 20, 30, 30]])
    labels = Boxes(corners, np.array([0.9, 0.3]), np.zeros(2, int))
    likely, unlikely = (expected_ap50([labels], [labels.only(np.array([each]))])[0] for each in (0, 1))
    assert (likely, unlikely) == pytest.approx((75, 25))
