"""Small detectors, with decoders spelt in the ways that real exports spell them."""

import numpy as np
from graphs import Net
from onnx import helper

HEIGHT, WIDTH = 64, 96
STRIDES = (8, 16, 32)
ANCHORS = np.array([[[6, 9], [14.5, 8]], [[20, 31], [40, 25]], [[48, 60], [80, 52]]], float)
CLASSES = 3


def features(net):
    x = net.conv(net.x, 3, 4, 8, strides=[8, 8], pads=[0] * 4)
    for stride in STRIDES:
        x = net.silu(net.norm(x))
        yield stride, x
        x = net.conv(x, strides=[2, 2]) if stride < STRIDES[-1] else x


def cells(stride):
    """[rows, columns, 2], with x first."""
    return np.stack(np.meshgrid(np.arange(WIDTH // stride), np.arange(HEIGHT // stride)), -1).astype(float)


def anchored(net, form="squared", reach=(2, 2, 2), by_cell=False, implicit=False, shift=0.0, score=None):
    """Each level's raw map, and its rows of centre, size, objectness and classes."""
    maps, levels, fields = [], [], 5 + CLASSES
    for (stride, x), anchors, span in zip(features(net), ANCHORS, reach):
        raw = net.conv(net.Add(x, net.normal(1, 4, 1, 1)) if implicit else x, 4, 2 * fields, 1)
        maps.append(raw := net.Mul(net.normal(1, 2 * fields, 1, 1), raw) if implicit else raw)
        planes = net.Reshape(raw, [0, 2, fields, HEIGHT // stride, WIDTH // stride])
        rows = net.Transpose(planes, perm=[0, 3, 4, 1, 2] if by_cell else [0, 1, 3, 4, 2])
        xy, wh, scores = net.Split(rows, [2, 2, fields - 4], axis=-1, outputs=3)
        grid = (cells(stride)[:, :, None] if by_cell else cells(stride)) - (span - 1) / 2 + shift
        xy = net.Mul(net.Add(net.Mul(net.Sigmoid(xy), float(span)), grid), float(stride))
        anchors = anchors if by_cell else anchors[:, None, None]
        wh = net.Mul(net.Pow(net.Sigmoid(wh), 2.0), 4 * anchors) if form == "squared" else net.Mul(net.Exp(wh), anchors)
        scores = net.Sigmoid(scores)
        joined = net.Concat(xy, wh, score(scores) if score else scores, axis=-1)
        levels.append(net.Reshape(joined, [0, -1, fields]))
    return maps, levels


def anchor_free(net, bins=16, classes=CLASSES, joined=True):
    """The raw maps, and YOLOv8's output. Older exports join each level's two maps first."""
    pairs = [(net.conv(x, 4, 4 * bins, 1), net.conv(x, 4, classes, 1)) for _, x in features(net)]

    def flat(maps):
        return net.Concat(*(net.Reshape(each, [0, 0, -1]) for each in maps), axis=2)

    if joined:
        whole = flat(net.Concat(*pair, axis=1) for pair in pairs)
        sides, scores = net.Split(whole, [4 * bins, classes], axis=1, outputs=2)
    else:
        sides, scores = map(flat, zip(*pairs))
    if bins > 1:
        shares = net.Softmax(net.Transpose(net.Reshape(sides, [0, 4, bins, -1]), perm=[0, 2, 1, 3]), axis=1)
        sides = net.Reshape(net.Conv(shares, np.arange(float(bins)).reshape(1, -1, 1, 1)), [0, 4, -1])
    centres = np.concatenate([cells(stride).reshape(-1, 2) for stride in STRIDES]).T + 0.5
    strides = np.concatenate([np.full(cells(stride).size // 2, float(stride)) for stride in STRIDES])
    before, after = net.Split(sides, [2, 2], axis=1, outputs=2)
    low, high = net.Sub(centres, before), net.Add(centres, after)
    boxes = net.Mul(net.Concat(net.Div(net.Add(low, high), 2.0), net.Sub(high, low), axis=1), strides)
    return [name for pair in pairs for name in pair], net.Concat(boxes, net.Sigmoid(scores), axis=1)


def boxes_and_scores(net, rows):
    xywh, objectness, classes = net.Split(rows, [4, 1, CLASSES], axis=2, outputs=3)
    corners = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    return net.MatMul(xywh, corners), net.Mul(objectness, classes)


def with_nms(net, rows):
    """YOLOv7's end-to-end output for one image: rows of its index, corners, class and score."""
    boxes, scores = boxes_and_scores(net, rows)
    scores = net.Transpose(scores, perm=[0, 2, 1])
    chosen = net.NonMaxSuppression(boxes, scores, [100], [0.6], [0.001])
    image, label = (net.Cast(net.Gather(chosen, [column], axis=1), to=1) for column in (0, 1))
    corners = net.GatherND(boxes, net.Gather(chosen, [0, 2], axis=1))
    return net.Concat(image, corners, label, net.Unsqueeze(net.GatherND(scores, chosen), [1]), axis=1)


def image_net(batch=1, **options):
    return Net((batch, 3, HEIGHT, WIDTH), **options)


def yolov5(batch=1, dtype=np.float32, **options):
    net = image_net(batch, dtype=dtype)
    return net.model(net.Concat(*anchored(net, **options)[1], axis=1))


def yolov8(batch=1, **options):
    net = image_net(batch)
    return net.model(anchor_free(net, **options)[1])


def bare():
    net = image_net()
    return net.model(*(net.conv(x, 4, 2 * (5 + CLASSES), 1) for _, x in features(net)))


def named(model, names):
    helper.set_model_props(model, {"names": names if isinstance(names, str) else str(dict(enumerate(names)))})
    return model
