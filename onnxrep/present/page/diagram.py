"""Drawing a block's operators, from its inputs at the top to its outputs at the bottom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean
from xml.etree.ElementTree import Element

from onnxrep.present.block_kinds import by_kind, in_order, title, written
from onnxrep.present.page.markup import named, tag
from onnxrep.report import Block, Operator, shape_in_words

ROW, GAP, LETTER = 54, 12, 7.2  # pixels
_SHORT = {"BatchNormalization": "BatchNorm"}
_STYLES = {"BatchNormalization": "norm", "Add": "sum", "Sub": "sum", "Sum": "sum", "Concat": "sum"}


@dataclass(eq=False)
class Spot:
    """A box; without a label, a place that an edge passes through on its way down."""

    row: int
    label: str = ""
    detail: str = ""
    style: str = ""
    tensor: str = ""
    sources: list[Spot] = field(default_factory=list)
    x: float = 0

    @property
    def width(self) -> float:
        return max(len(self.label), len(self.detail) * 0.85) * LETTER + 20 if self.label else 4

    @property
    def half_height(self) -> float:
        return 18 if self.detail else 12

    @property
    def y(self) -> float:
        return self.row * ROW + 14.0


def block_figures(blocks: Sequence[Block]) -> list[Element]:
    """Each kind of block once, before and after, with the places where it occurs."""
    figures = []
    for alike in by_kind(blocks):
        first = alike[0]
        letters: dict[str, str] = {}
        sides = [
            tag("div", tag("h4", side), _drawing(operators, first.tensor, letters))
            for side, operators in (("before", first.before), ("after", first.after))
        ]
        caption = tag("figcaption", named(first.made_by, [block.tensor for block in alike]))
        figures.append(tag("figure.block", caption, tag("div.sides", sides[0], tag("span.becomes", "→"), sides[1])))
    return [tag("div.cards", *figures)] if figures else []


def _drawing(operators: Sequence[Operator], result: str, letters: dict[str, str]) -> Element:
    """`letters` names the inputs, alike before and after."""
    rows = _rows(operators, result, letters)
    for row in rows:
        _place(row)
    spots = [spot for row in rows for spot in row]
    left = min(spot.x - spot.width / 2 for spot in spots) - 2
    width, height = max(spot.x + spot.width / 2 for spot in spots) + 2 - left, rows[-1][0].y + 14
    edges = [_edge(source, spot) for spot in spots for source in spot.sources]
    boxes = [_box(spot) for spot in spots if spot.label]
    view, label = f"{left:.1f} 0 {width:.1f} {height:.1f}", ", ".join(map(title, operators)) or "nothing"
    return tag("svg", *edges, *boxes, viewBox=view, width=width, role="img", aria_label=label)


def _rows(operators: Sequence[Operator], result: str, letters: dict[str, str]) -> list[list[Spot]]:
    """Each operator one row below the lowest that it reads."""
    spots: list[Spot] = []
    writers: dict[str, Spot] = {}

    def letter(name: str) -> str:
        return letters.setdefault(name, f"x{len(letters) + 1}" if letters else "x")

    def add(label: str, detail: str, style: str, tensor: str, inputs: Sequence[str]) -> Spot:
        sources = [writers.get(name) or add(letter(name), "", "end", name, ()) for name in inputs]
        spot = Spot(max((source.row + 1 for source in sources), default=0), label, detail, style, tensor)
        for source in sources:
            for row in range(source.row + 1, spot.row):
                spots.append(source := Spot(row, sources=[source]))
            spot.sources.append(source)
        spots.append(spot)
        writers[tensor] = spot
        return spot

    for each in in_order(operators):
        weight = shape_in_words(each.weight) if each.weight else ""
        label = _SHORT.get(each.op, title(each))
        spot = add(label, weight, "weighted" if weight else _STYLES.get(each.op, "other"), each.output, each.inputs)
        writers.update(dict.fromkeys(each.other_outputs, spot))
    read = {name for each in operators for name in each.inputs}
    for name in [name for each in operators for name in written(each) if name not in read] or [result]:
        add("y", "", "end", name, [name])
    rows: list[list[Spot]] = [[] for _ in range(max(spot.row for spot in spots) + 1)]
    for spot in spots:
        rows[spot.row].append(spot)
    return rows


def _place(row: list[Spot]) -> None:
    """Each as near below its sources as it can be: those that would overlap form a group, centred on their wishes."""
    wishes = {spot: fmean(source.x for source in spot.sources) if spot.sources else 0 for spot in row}
    row.sort(key=lambda spot: round(wishes[spot], 3))
    offsets = list(accumulate(((a.width + b.width) / 2 + GAP for a, b in pairwise(row)), initial=0.0))
    groups: list[list[float]] = []
    for spot, offset in zip(row, offsets):
        groups.append([wishes[spot] - offset])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    starts = (start for group in groups for start in [fmean(group)] * len(group))
    for spot, offset, start in zip(row, offsets, starts):
        spot.x = start + offset


def _edge(source: Spot, spot: Spot) -> Element:
    top, bottom = source.y + source.half_height, spot.y - spot.half_height
    middle, end = (top + bottom) / 2, bottom if spot.label else spot.y + spot.half_height
    curve = f"M{source.x:.1f} {top}C{source.x:.1f} {middle} {spot.x:.1f} {middle} {spot.x:.1f} {bottom}V{end}"
    return tag("path.edge", d=curve)


def _box(spot: Spot) -> Element:
    corner = {"x": spot.x - spot.width / 2, "y": spot.y - spot.half_height}
    frame = tag("rect", **corner, width=spot.width, height=2 * spot.half_height, rx=6)
    lines = [tag("text", spot.label, x=float(spot.x), y=spot.y + (-2 if spot.detail else 4))]
    lines += [tag("text.detail", spot.detail, x=float(spot.x), y=spot.y + 12)] if spot.detail else []
    return tag(f"g.{spot.style}", tag("title", spot.tensor), frame, *lines)
