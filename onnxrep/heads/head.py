"""What must be known of a detection head to turn its last convolutions into boxes."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from math import inf
from typing import Any, ClassVar

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model
from onnxrep.heads.geometry import sigmoid

FORMS: dict[str, type[Head]] = {}  # each subclass that states a `form` enters itself


@dataclass(frozen=True)
class Level:
    outputs: tuple[str, ...]  # their channels follow one another
    stride: int
    anchors: tuple[tuple[float, float], ...] = ()  # width and height in input pixels
    reach: float = 1.0  # the cells that a centre's sigmoid spans: 2 in YOLOv5, darknet's scale_x_y


@dataclass(frozen=True)
class Head(ABC):
    """Each form is a subclass, and the fields that it adds are recorded with these. `levels` are finest first.

    A candidate is one anchor in one cell. Its `fields` are its channels, and `cells` are centres, in cells.
    """

    form: ClassVar[str]
    layout: ClassVar[str]  # the order of the axes, in words
    bare_hint: ClassVar[str] = ""  # what to try if this form was assumed, and is the wrong one

    levels: tuple[Level, ...] = ()
    classes: int = 0
    bins: int = 0
    names: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        if "form" in vars(cls):
            FORMS[cls.form] = cls

    @property
    @abstractmethod
    def first_class(self) -> int:
        """Its place among a candidate's fields."""

    @property
    def gate_fields(self) -> slice:
        """No score of a candidate is above the sigmoid of the largest of these."""
        return slice(self.first_class, self.first_class + self.classes)

    @property
    @abstractmethod
    def unbounded_fields(self) -> slice:
        """Those that pass through no sigmoid."""

    @abstractmethod
    def boxes(self, level: Level, fields: np.ndarray, anchor: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Each candidate's left, top, right and bottom, in input pixels."""

    def scores(self, fields: np.ndarray) -> np.ndarray:
        return sigmoid(fields[:, self.first_class : self.first_class + self.classes])

    @classmethod
    @abstractmethod
    def guesses(cls, channels: int, anchors: int) -> Iterator[Head]:
        """The heads, still without levels and classes, whose boxes a map of so many channels could hold."""

    @abstractmethod
    def fit_level(
        self, name: str, fields: np.ndarray, anchor: np.ndarray, cells: np.ndarray, boxes: np.ndarray
    ) -> Level:
        """The level that comes closest to giving these boxes. The caller tests whether it does."""

    def is_valid(self) -> bool:
        """Whether a record that was read makes sense."""
        counts = [self.classes, self.first_class, *(level.stride for level in self.levels)]
        sizes = [size for level in self.levels for pair in (*level.anchors, (level.reach,)) for size in pair]
        return (
            all(type(count) is int and count > 0 for count in counts)
            and all(0 < size < inf for size in sizes)
            and len({(len(level.anchors), len(level.outputs)) for level in self.levels}) == 1
            and len(self.names) in (0, self.classes)
        )

    def c_arrays(self) -> dict[str, list[Any]]:
        """What the form adds to the C header, by declaration."""
        return {}

    @property
    def outputs(self) -> list[str]:
        return [name for level in self.levels for name in level.outputs]

    def channels(self, level: Level) -> int:
        return (len(level.anchors) or 1) * (self.first_class + self.classes)

    def __str__(self) -> str:
        strides = ", ".join(str(level.stride) for level in self.levels)
        return f"{self.form} form, {self.classes} class{'es' * (self.classes != 1)}, strides {strides}"

    def to_record(self) -> dict[str, Any]:
        return asdict(self) | {"form": self.form, "layout": self.layout}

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
    form = FORMS[entry["form"]]
    stated: dict[str, Any] = {field.name: entry[field.name] for field in fields(form)}
    stated.update(levels=levels, names=_texts(entry["names"]))
    head = form(**stated)
    if entry["layout"] != head.layout or not head.is_valid():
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
