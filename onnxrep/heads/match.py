"""Recognising a head by what its decoder computes, however the exporter spelt it.

The decoder is run on noise. Strides and anchors are fitted to its boxes, and a head is accepted only if decoding the
same noise here gives every one of the graph's boxes and scores.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from onnxrep.graph import Tensor
from onnxrep.heads.decode import decode
from onnxrep.heads.geometry import cell_centres, to_corners
from onnxrep.heads.head import FORMS, Head
from onnxrep.heads.tail import Tail

_FITTED_CELLS = 61  # of each level; all are compared afterwards
Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Table:
    """How a tensor lists decoded candidates: four box fields along `axis`, then the scores."""

    tensor: str
    axis: int
    corners: bool = False  # or else centre and size
    relative: bool = False  # to the input's size, or else in pixels
    classes: int = 0
    objectness: bool = False

    def rows(self, value: np.ndarray) -> np.ndarray:
        return np.moveaxis(value, self.axis, -1).reshape(-1, value.shape[self.axis])

    def boxes(self, rows: np.ndarray, size: Size) -> np.ndarray:
        boxes = rows[:, :4] * np.array(size * 2, np.float32) if self.relative else rows[:, :4]
        return boxes if self.corners else to_corners(boxes[:, :2], boxes[:, 2:])

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, 4:5] * rows[:, 5 : 5 + self.classes] if self.objectness else rows[:, 4 : 4 + self.classes]


class Matcher:
    def __init__(self, tail: Tail, maps: Sequence[Tensor], size: Size) -> None:
        self.tail, self.size = tail, size
        self.values = tail.probe(maps)
        self.batch = len(self.values[maps[0]])
        self.noise = {tensor.name: self.values[tensor][0] for tensor in maps}
        self.results = [t for t in tail.results(self.values) if self.values[t].dtype.kind == "f"]

    def heads(self) -> list[tuple[Head, Table | None]]:
        """Each head that the graph decodes, with the table of its boxes and scores if one tensor holds both."""
        found: list[tuple[Head, Table | None]] = []
        for tensor in self.results:
            explained = {name for head, _ in found for name in head.outputs}
            if explained.isdisjoint(source.name for source in self.tail.sources[tensor]):
                matches = (self._with_scores(tensor, *boxes) for boxes in self._boxes_in(tensor))
                found += [match] if (match := next(filter(None, matches), None)) else []
        # In a single cell, any sigmoid passes for a box.
        return found if any(self.noise[name][0].size > 1 for head, _ in found for name in head.outputs) else []

    def _levels(self, tensor: Tensor) -> dict[tuple[int, ...], list[str]]:
        """The maps that a tensor comes from, by their rows and columns."""
        levels: dict[tuple[int, ...], list[str]] = {}
        for source in self.tail.sources[tensor]:
            levels.setdefault(self.noise[source.name].shape[1:], []).append(source.name)
        return levels

    def _tables(self, tensor: Tensor) -> Iterator[tuple[Table, np.ndarray]]:
        """Each way to read a tensor as rows, if every cell then has as many; with the first image's rows."""
        value = self.values[tensor]
        cells = sum(rows * columns for rows, columns in self._levels(tensor))
        for axis in range(-1, -value.ndim - 1, -1):
            if value.size and value.size // value.shape[axis] % (cells * self.batch) == 0:
                rows = (table := Table(tensor.name, axis)).rows(value)
                yield table, rows[: len(rows) // self.batch]

    def _boxes_in(self, tensor: Tensor) -> Iterator[tuple[Head, Table, np.ndarray]]:
        """The heads that fit a tensor's boxes, still without classes, and the order that sorts its rows as ours."""
        levels = self._levels(tensor)
        cells = [rows * columns for rows, columns in levels]
        for plain, rows in self._tables(tensor):
            anchors = len(rows) // sum(cells)
            blocks = np.split(np.arange(len(rows)), np.cumsum(cells)[:-1] * anchors)
            for by_cell, corners, relative in product((False, True), repeat=3):
                if rows.shape[1] < 4 or (by_cell and anchors == 1):
                    continue
                table = replace(plain, corners=corners, relative=relative)
                orders = [block.reshape(-1, anchors).T if by_cell else block.reshape(anchors, -1) for block in blocks]
                fits = [self._fit(names, table, rows, order) for names, order in zip(levels.values(), orders)]
                heads = list(filter(None, fits))
                if len(heads) == len(fits) and len({replace(head, levels=()) for head in heads}) == 1:
                    joined = replace(heads[0], levels=tuple(head.levels[0] for head in heads))
                    yield joined, table, np.concatenate([order.ravel() for order in orders])

    def _fit(self, names: list[str], table: Table, rows: np.ndarray, order: np.ndarray) -> Head | None:
        """One level, from a few of its cells. `order` holds the row of each anchor and cell."""
        anchors, cells = order.shape
        anchor, cell = np.indices((anchors, min(cells, _FITTED_CELLS))).reshape(2, -1)
        cell = cell * (cells - 1) // max(cell.max(), 1)
        boxes = table.boxes(rows[order[anchor, cell]], self.size)
        if not np.isfinite(boxes).all():
            return None
        for name in names:
            channels, _, columns = self.noise[name].shape
            centres = cell_centres(*np.divmod(cell, columns))
            for head in (guess for form in FORMS.values() for guess in form.guesses(channels, anchors)):
                fields = self.noise[name].reshape(anchors, -1, cells)[anchor, :, cell]
                level = head.fit_level(name, fields, anchor, centres, boxes)
                in_pixels = 0.5 < level.stride * columns / self.size[0] < 2
                is_sane = in_pixels and np.min(level.anchors or 1) > 0 and level.reach > 0
                if is_sane and _same_boxes(head.boxes(level, fields, anchor, centres), boxes):
                    return replace(head, levels=(level,))
        return None

    def _with_scores(
        self, tensor: Tensor, boxes_only: Head, table: Table, order: np.ndarray
    ) -> tuple[Head, Table | None] | None:
        graph_boxes = table.boxes(table.rows(self.values[tensor])[order], self.size)
        for other in sorted(self.results, key=lambda each: each is not tensor):
            if not all(source.name in self.noise for source in self.tail.sources[other]):
                continue
            levels = self._levels(other)
            for head in self._with_classes(boxes_only, levels) if list(levels) == list(self._levels(tensor)) else ():
                boxes, scores = decode(head, self.noise)
                if not _same_boxes(boxes, graph_boxes):
                    return None
                for plain, rows in self._tables(other):
                    if len(rows) != len(order):
                        continue
                    for objectness in (True, False):
                        whole = replace(table, classes=head.classes, objectness=objectness)
                        if _same_scores(whole.scores(rows)[order], scores):
                            return head, whole if (plain.tensor, plain.axis) == (table.tensor, table.axis) else None
                    if _same_scores(rows[order], scores):
                        return head, None
        return None

    def _with_classes(self, head: Head, levels: dict[tuple[int, ...], list[str]]) -> Iterator[Head]:
        """The class scores follow the boxes in their map, or are in another of the same size."""
        others = [
            [(name,) for name in names if name not in level.outputs and not level.anchors]
            for level, names in zip(head.levels, levels.values())
        ]
        for added in ([()] * len(others), *zip(*others)):
            whole = tuple(replace(level, outputs=level.outputs + more) for level, more in zip(head.levels, added))
            fields = {sum(len(self.noise[n]) for n in level.outputs) // (len(level.anchors) or 1) for level in whole}
            if len(fields) == 1 and (classes := fields.pop() - head.first_class) > 0:
                yield replace(head, levels=whole, classes=classes)


def _same_boxes(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """To a twentieth of a pixel and a thousandth of the box, which leaves room for constants stored as fp16."""
    return bool((np.abs(ours - theirs) <= 0.05 + 1e-3 * np.tile(np.abs(ours[:, 2:] - ours[:, :2]), 2)).all())


def _same_scores(theirs: np.ndarray, ours: np.ndarray) -> bool:
    return theirs.shape == ours.shape and bool(np.abs(theirs - ours).max() < 1e-4)
