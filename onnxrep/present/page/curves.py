"""The page of `eval`, with its precision-recall curves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from onnxrep.present.page.markup import remarks, section, table, tag, write_page

if TYPE_CHECKING:
    from onnxrep.evaluation.results import ClassResult, Evaluation

WIDTH, HEIGHT, LEFT, TOP = 200, 160, 42, 6  # of the plotted area, and its corner
SERIES_STYLES = 6  # as many as style.css has


def write_eval_page(results: Sequence[Evaluation], path: Path) -> None:
    from onnxrep.present import evaluation  # the other pages do without its imports

    write_page(
        path,
        "eval",
        ", ".join(result.model for result in results),
        *remarks(evaluation.remarks(results, "warnings"), evaluation.remarks(results, "notes")),
        *section("Accuracy", table(*evaluation.summary_table(results))),
        *section("Precision and recall at an IoU of 0.5", *_charts(results)),
        *(section("By class", table(*evaluation.class_table(results))) if results[0].classes else ()),
    )


def _charts(results: Sequence[Evaluation]) -> list[Element]:
    """The mean over the classes, then each class, with a curve for each model that has it."""
    by_class: dict[str, dict[int, ClassResult]] = {}
    means: dict[int, ClassResult] = {}
    for index, result in enumerate(results):
        measured = [each for each in result.classes if each.precision]
        for each in measured:
            by_class.setdefault(each.name, {})[index] = each
        if measured:
            precision = [fmean(column) for column in zip(*(each.precision for each in measured))]
            means[index] = replace(measured[0], metrics=result.metrics, precision=precision)
    if not means:
        return []
    charts = [_chart(name, curves) for name, curves in (("Mean of all classes", means), *by_class.items())]
    legend = tag("ul.legend", *(_key(index, result.model) for index, result in enumerate(results)))
    return [legend, tag("div.charts", *charts)]


def _chart(name: str, curves: dict[int, ClassResult]) -> Element:
    lines = [
        tag(f"polyline.{_style(index)}", points=" ".join(map(_point, curve.recall, curve.precision)))
        for index, curve in curves.items()
    ]
    view = f"0 0 {LEFT + WIDTH + 10} {TOP + HEIGHT + 32}"
    plot = tag("svg", *_axes(), *lines, viewBox=view, role="img", aria_label=f"Precision over recall: {name}")
    keys = (_key(index, f"AP50 {curve.metrics.get('ap50') or 0:.3f}") for index, curve in curves.items())
    return tag("figure", tag("figcaption", name), plot, tag("ul.legend", *keys))


def _point(recall: float, precision: float) -> str:
    return f"{LEFT + WIDTH * recall:.1f},{TOP + HEIGHT * (1 - precision):.1f}"


def _axes() -> list[Element]:
    grid = "".join(f"M{_point(0, at / 4)}h{WIDTH}M{_point(at / 4, 1)}v{HEIGHT}" for at in range(5))
    return [
        tag("path.grid", d=grid),
        *(tag("text.tick", f"{at:g}", x=LEFT + WIDTH * at, y=TOP + HEIGHT + 14) for at in (0, 0.5, 1)),
        *(tag("text.tick", f"{at:g}", x=LEFT - 13, y=TOP + HEIGHT * (1 - at) + 3) for at in (0, 0.5, 1)),
        tag("text.tick", "recall", x=LEFT + WIDTH / 2, y=TOP + HEIGHT + 28),
        tag("text.tick", "precision", transform=f"translate(9 {TOP + HEIGHT / 2}) rotate(-90)"),
    ]


def _style(index: int) -> str:
    return f"curve.series{index % SERIES_STYLES}"


def _key(index: int, text: str) -> Element:
    return tag("li", tag("svg", tag(f"path.{_style(index)}", d="M0 4H26"), viewBox="0 0 26 8"), text)
