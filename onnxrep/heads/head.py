"""What must be known of a detection head to turn its last convolutions into boxes."""

from __future__ import annotations

import ast
from dataclasses import asdict, dataclass
from math import inf
from typing import Any, Literal

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model

Form = Literal["exponential", "squared", "distribution"]
ANCHOR_FIELDS = 5  # x, y, w, h and objectness come before each anchor's classes
_ANCHORED_LAYOUT = "batch, anchor, (x, y, w, h, objectness, classes), row, column"
LAYOUTS: dict[Form, str] = {
    "exponential": _ANCHORED_LAYOUT,
    "squared": _ANCHORED_LAYOUT,
    "distribution": "batch, ((left, top, right, bottom) x bins, classes), row, column",
}


@dataclass(frozen=True)
class Level:
    outputs: tuple[str, ...]  # their channels follow one another
    stride: int
    anchors: tuple[tuple[float, float], ...] = ()  # width and height in input pixels
    reach: float = 1.0  # the cells that a centre's sigmoid spans: 2 in YOLOv5, darknet's scale_x_y


@dataclass(frozen=True)
class Head:
    """`levels` are finest first. `bins` is for the distribution form, where 1 stands for plain distances."""

    form: Form
    levels: tuple[Level, ...]
    classes: int
    bins: int = 0
    names: tuple[str, ...] = ()

    @property
    def layout(self) -> str:
        return LAYOUTS[self.form]

    @property
    def outputs(self) -> list[str]:
        return [name for level in self.levels for name in level.outputs]

    @property
    def first_class(self) -> int:
        """Its place among a candidate's fields."""
        return 4 * self.bins or ANCHOR_FIELDS

    def channels(self, level: Level) -> int:
        return (len(level.anchors) or 1) * (self.first_class + self.classes)

    def __str__(self) -> str:
        strides = ", ".join(str(level.stride) for level in self.levels)
        return f"{self.form} form, {self.classes} class{'es' * (self.classes != 1)}, strides {strides}"

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"layout": self.layout}

    @staticmethod
    def recorded(model: Model) -> Head | None:
        """The head that an earlier cut left in the metadata, once it is seen to fit the model's outputs."""
        if "head" not in model.record:
            return None
        try:
            head = _parse(model.record["head"])
        except (KeyError, TypeError, ValueError, OverflowError):
            raise OnnxrepError("the head in the model's metadata is damaged; cut the original export again") from None
        shapes = {tensor.name: tensor.shape or (None,) * 4 for tensor in model.graph.outputs}
        for level in head.levels:
            found = [shapes.get(name, ()) for name in level.outputs]
            channels: list[Any] = [shape[1] if len(shape) == 4 else 0 for shape in found]
            if 0 in channels or (None not in channels and sum(channels) != head.channels(level)):
                raise OnnxrepError(
                    f"the head in the model's metadata needs {head.channels(level)} channels in the outputs "
                    f"{', '.join(map(repr, level.outputs))}, which the model lacks; cut the original export again"
                )
        return head


def _parse(entry: Any) -> Head:
    levels = tuple(
        Level(
            _texts(level["outputs"]),
            level["stride"],
            tuple((float(width), float(height)) for width, height in level["anchors"]),
            float(level["reach"]),
        )
        for level in entry["levels"]
    )
    head = Head(entry["form"], levels, entry["classes"], entry["bins"], _texts(entry["names"]))
    is_anchored = head.form != "distribution"
    counts = [head.classes, head.first_class, *(level.stride for level in levels)]
    sizes = [size for level in levels for pair in (*level.anchors, (level.reach,)) for size in pair]
    if not (
        entry["layout"] == head.layout
        and all(type(count) is int and count > 0 for count in counts)
        and all(0 < size < inf for size in sizes)
        and len({(len(level.anchors), len(level.outputs)) for level in levels}) == 1
        and bool(levels[0].anchors) == is_anchored == (head.bins == 0)
        and len(head.names) in (0, head.classes)
    ):
        raise ValueError
    return head


def _texts(values: Any) -> tuple[str, ...]:
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise TypeError
    return tuple(values)


def class_names(model: Model) -> tuple[str, ...]:
    """From the `names` entry that Ultralytics writes: a Python or JSON literal, as a list or by index."""
    try:
        names = ast.literal_eval(model.metadata.get("names", "()").strip())
        if isinstance(names, dict):
            by_index = {int(index): name for index, name in names.items()}
            names = [by_index[index] for index in range(len(by_index))]
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        return ()
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()
