"""What must be known of a detection head to turn its last convolutions into boxes."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from math import inf
from typing import Any

import numpy as np

from onnxrep.errors import OnnxrepError
from onnxrep.graph import Model, Tensor
from onnxrep.heads.extras import Angle, Extra, Masks
from onnxrep.heads.forms import FORMS, Form
from onnxrep.heads.geometry import Priors, grouped, sigmoid, softmax, to_corners, turned, ungrouped

_ALWAYS_RECORDED = ("form", "levels", "classes", "bins", "names")  # any other field only if it is not the default


@dataclass(frozen=True)
class Level:
    outputs: tuple[str, ...]  # each holds some of the fields of every anchor, and these follow one another
    stride: int
    anchors: tuple[tuple[float, float], ...] = ()  # width and height in input pixels
    reach: float = 1.0  # the cells that a centre's sigmoid spans: 2 in YOLOv5, darknet's scale_x_y

    @property
    def per_cell(self) -> int:
        return len(self.anchors) or 1

    def planes(self, maps: Sequence[np.ndarray]) -> np.ndarray:
        """Its outputs as one array that ends in the axes anchor, field, row and column."""
        parts = [each.reshape(*each.shape[:-3], self.per_cell, -1, *each.shape[-2:]) for each in maps]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-3)

    def priors(self, anchor: np.ndarray, row: np.ndarray, column: np.ndarray) -> Priors:
        steps = np.full((len(row), 2), self.stride, np.float32)
        sizes = np.array(self.anchors, np.float32)[anchor] if self.anchors else steps
        cells = np.stack([column, row], axis=1).astype(np.float32) + 0.5
        return Priors(cells, steps, sizes, np.full((len(row), 1), self.reach, np.float32))


@dataclass(frozen=True)
class Head:
    """`form` names its transforms in `FORMS`, and `levels` give its priors, finest first.

    A candidate is one anchor in one cell, and its `fields` are its channels.
    """

    form: str
    levels: tuple[Level, ...] = ()
    classes: int = 0
    bins: int = 0  # of each side's distance; one stands for the distance itself
    names: tuple[str, ...] = ()
    extra: Extra | None = None
    activated: bool = False  # the graph has already taken the sigmoid of the bounded fields
    origin: float = 0.5  # where in its cell the distances start: the middle, or 0 for the top left corner
    classes_first: bool = False
    variances: tuple[float, float] = (1.0, 1.0)  # the factors of the centre's fields and of the size's
    powers: tuple[float, float] = (1.0, 1.0)  # of the objectness and of the class's chance, in a score
    stretched: bool = False  # each level's cells are spread evenly over what the finest level covers

    @property
    def rules(self) -> Form:
        return FORMS[self.form]

    @property
    def box_fields(self) -> int:
        """How many of a candidate's fields are neither classes nor extra."""
        return 4 + bool(self.rules.fifth) if self.rules.centre else 4 * self.bins

    @property
    def class_fields(self) -> slice:
        first = 0 if self.classes_first else self.box_fields
        return slice(first, first + self.classes)

    @property
    def field_count(self) -> int:
        return self.box_fields + self.classes + (self.extra.channels if self.extra else 0)

    @property
    def bounded_fields(self) -> np.ndarray:
        """For each field, whether it is a box's or a score's and passes through a sigmoid."""
        mask = np.zeros(self.field_count, bool)
        mask[self.rules.bounded] = True
        mask[4] = self.rules.fifth == "objectness"
        mask[self.class_fields] = not self.rules.softmax
        return mask

    @property
    def layout(self) -> str:
        """The order of the axes, in words."""
        box = ["x", "y", "w", "h", self.rules.fifth] if self.rules.centre else ["(left, top, right, bottom) x bins"]
        names = ["classes", *box] if self.classes_first else [*box, "classes"]
        names += [self.extra.kind] if self.extra else []
        return f"batch, {'anchor, ' * bool(self.levels[0].anchors)}({', '.join(names)}), row, column"

    def gates(self, planes: np.ndarray) -> np.ndarray:
        """A logit for each candidate in a level's planes. No score is above its sigmoid, to the first of `powers`."""
        if self.rules.fifth == "objectness":
            return planes[..., 4, :, :]
        best = planes[..., self.class_fields, :, :].max(axis=-3)
        return best - planes[..., 4, :, :] if self.rules.fifth else best

    def spread(self, priors: Priors, level: Level, grid: np.ndarray, finest: np.ndarray) -> Priors:
        """A level's priors, once its columns and rows are known, and those of the finest level."""
        if self.rules.prior == "input":
            priors = priors._replace(sizes=priors.sizes * finest * (self.levels[0].stride / level.stride))
        if self.stretched:
            priors = priors._replace(steps=priors.steps * (finest / grid) * (self.levels[0].stride / level.stride))
        return priors

    def centres_and_sizes(self, fields: np.ndarray, priors: Priors) -> tuple[np.ndarray, np.ndarray]:
        """In input pixels."""
        if not (self.rules.centre and self.rules.size):
            return self._between_sides(fields, priors)
        centres, sizes = (
            self._bounded(fields[:, at : at + 2]) if at in range(4)[self.rules.bounded] else fields[:, at : at + 2] * by
            for at, by in zip((0, 2), self.variances)
        )
        return self.rules.centre(centres, priors), self.rules.size(sizes, priors)

    def _between_sides(self, fields: np.ndarray, priors: Priors) -> tuple[np.ndarray, np.ndarray]:
        """Each distance is the mean of its bins. An oriented box measures them along its own sides."""
        sides = fields[:, -self.box_fields :] if self.classes_first else fields[:, : self.box_fields]
        if self.bins > 1:
            places = np.arange(self.bins, dtype=np.float32)[:, None]
            sides = ungrouped((softmax(grouped(sides, self.bins), 2) * places).sum(2, keepdims=True))
        before, after = sides[:, :2], sides[:, 2:]
        shifts = (after - before) / 2
        if isinstance(self.extra, Angle):
            shifts = turned(shifts, self.extra.decode(fields[:, -1:], priors))
        return (priors.cells + (self.origin - 0.5) + shifts) * priors.steps, (before + after) * priors.sizes

    def boxes(self, fields: np.ndarray, priors: Priors) -> np.ndarray:
        """Each candidate's left, top, right and bottom, in input pixels."""
        return to_corners(*self.centres_and_sizes(fields, priors))

    def _bounded(self, fields: np.ndarray) -> np.ndarray:
        return fields if self.activated else sigmoid(fields)

    def chances(self, fields: np.ndarray) -> np.ndarray:
        """Of the fifth field, if the form has one, and of the classes."""
        own = fields[:, 4 : self.class_fields.stop] if self.rules.fifth else fields[:, self.class_fields]
        if not self.rules.softmax:
            return self._bounded(own)
        if self.rules.fifth == "background":
            return softmax(own, 1)
        return np.concatenate([self._bounded(own[:, :1]), softmax(own[:, 1:], 1)], axis=1)

    def scores(self, fields: np.ndarray) -> np.ndarray:
        chances = self.chances(fields)
        if self.rules.fifth == "objectness":
            return chances[:, :1] ** self.powers[0] * chances[:, 1:] ** self.powers[1]
        return chances[:, 1:] if self.rules.fifth else chances

    def extras(self, fields: np.ndarray, priors: Priors) -> np.ndarray:
        own = fields[:, self.box_fields + self.classes :]
        return self.extra.decode(own, priors) if self.extra else own

    def is_valid(self) -> bool:
        """Whether a record that was read makes sense."""
        rules, anchors = self.rules, {len(level.anchors) for level in self.levels}
        counts = [self.classes, self.box_fields, *(level.stride for level in self.levels)]
        sizes = [size for level in self.levels for pair in (*level.anchors, (level.reach,)) for size in pair]
        if rules.centre:
            fits_the_form = (self.bins, self.origin, self.classes_first) == (0, 0.5, False)
            fits_the_form &= 0 not in anchors if rules.prior == "anchor" else anchors == {0}
        else:
            fits_the_form = self.origin in (0, 0.5) and len(anchors) == 1 and not (self.classes_first and self.extra)
        return (
            fits_the_form
            and all(type(count) is int and count > 0 for count in counts)
            and all(0 < size < inf for size in (*sizes, *self.variances, *self.powers))
            and all(type(flag) is bool for flag in (self.activated, self.classes_first, self.stretched))
            and len({len(level.outputs) for level in self.levels}) == 1
            and len(self.names) in (0, self.classes)
            and (self.powers == (1, 1) or rules.fifth == "objectness")
            and (self.extra is None or self.extra.is_valid())
        )

    @property
    def outputs(self) -> list[str]:
        return [name for level in self.levels for name in level.outputs]

    @property
    def prototypes(self) -> list[str]:
        """The output that masks are made from, if there are any."""
        return [self.extra.prototypes] if isinstance(self.extra, Masks) else []

    def channels(self, level: Level) -> int:
        return level.per_cell * self.field_count

    def __str__(self) -> str:
        strides, extra = ", ".join(str(level.stride) for level in self.levels), f"{self.extra}, " * bool(self.extra)
        origin = ", measured from the cells' corners" * (self.origin == 0)
        return f"{self.form} form, {self.classes} class{'es' * (self.classes != 1)}, {extra}strides {strides}{origin}"

    def to_record(self) -> dict[str, Any]:
        values = asdict(self) | {"extra": self.extra and self.extra.to_record()}
        kept = (
            each.name for each in fields(self) if each.name in _ALWAYS_RECORDED or values[each.name] != each.default
        )
        return {name: values[name] for name in kept} | {"layout": self.layout}

    @staticmethod
    def parse(entry: Any) -> Head:
        try:
            return _parse(entry)
        except (KeyError, IndexError, TypeError, ValueError, OverflowError):
            raise OnnxrepError("the head in the model's metadata is damaged; cut the original export again") from None

    def lacks(self, tensors: Iterable[Tensor]) -> str:
        """What it needs and these do not hold, in words."""
        shapes = {tensor.name: tensor.shape or (None,) * 4 for tensor in tensors}
        needs = [(level.outputs, self.channels(level)) for level in self.levels]
        needs += [((name,), self.extra.channels) for name in self.prototypes if self.extra]
        for names, needed in needs:
            found = [shapes.get(name, ()) for name in names]
            channels: list[Any] = [shape[1] if len(shape) == 4 else 0 for shape in found]
            if 0 in channels or (None not in channels and sum(channels) != needed):
                return f"{needed} channels in the outputs {', '.join(map(repr, names))}"
        return ""

    @staticmethod
    def recorded(model: Model) -> Head | None:
        """The head that an earlier cut left in the metadata, once it is seen to fit the model's outputs."""
        if "head" not in model.record:
            return None
        head = Head.parse(model.record["head"])
        if lacking := head.lacks(model.graph.outputs):
            raise OnnxrepError(
                f"the head in the model's metadata needs {lacking}, which the model lacks; "
                "cut the original export again"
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
    stated = {each.name: entry[each.name] for each in fields(Head) if each.name in (*_ALWAYS_RECORDED, *entry)}
    stated.update(levels=levels, names=_texts(entry["names"]))
    if "extra" in stated:
        stated["extra"] = Extra.parse(stated["extra"])
    for key in {"variances", "powers"}.intersection(stated):
        first, second = map(float, stated[key])
        stated[key] = first, second
    head = Head(**stated)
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
