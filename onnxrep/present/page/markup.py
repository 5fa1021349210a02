"""Pages are built as element trees, so that text from a model or a data set can never become markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from onnxrep.graph.write import atomic_write, require_replaceable
from onnxrep.present.text import printable
from onnxrep.version import __version__

_DOCTYPE = b"<!DOCTYPE html>"
_ENDING = re.compile(rb"<footer>Written by onnxrep [^<]+</footer></body></html>\s*\Z")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def tag(name: str, /, *content: Element | str, **attributes: object) -> Element:
    """`tag("p.note", "text")`. An underscore in an attribute's name stands for a hyphen."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else printable(str(value)))
    for item in content:
        if not isinstance(item, str):
            element.append(item)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(item)
        else:
            element.text = (element.text or "") + printable(item)
    return element


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Element:
    """The first `left` columns hold text, and the others figures. A cell that begins with spaces is indented."""

    def line(kind: str, cells: Sequence[str]) -> Element:
        styles = (".figure" if i >= left else ".part" if cell.startswith(" ") else "" for i, cell in enumerate(cells))
        return tag("tr", *(tag(kind + style, cell) for style, cell in zip(styles, cells)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div.scroll", tag("table", tag("thead", line("th", header)), body))


def section(heading: str, *content: Element) -> list[Element]:
    """Nothing, if there is no content."""
    return [tag("section", tag("h2", heading), *content)] if content else []


def folded(summary: str, *content: Element) -> Element:
    return tag("details", tag("summary", summary), *content)


def named(heading: str, names: Sequence[str]) -> Element:
    """A count and a heading, which open to the names."""
    return folded(f"{len(names):,} × {heading}", tag("ul.names", *(tag("li", name) for name in names)))


def remarks(warnings: Iterable[str], notes: Iterable[str]) -> list[Element]:
    return [*(tag("p.verdict.warning", text) for text in warnings), *(tag("p.note", text) for text in notes)]


def require_page_or_nothing(path: Path) -> None:
    """`--html a.onnx b.onnx`, with the page's name forgotten, must not cost a model."""
    require_replaceable(path, _is_our_page, "a page of onnxrep's")


def _is_our_page(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_DOCTYPE)) == _DOCTYPE and bool(_ENDING.search(stream.read()[-200:]))


def write_page(path: Path, command: str, subject: str, *content: Element) -> None:
    require_page_or_nothing(path)
    style = Element("style")
    style.text = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{subject} · onnxrep {command}"),
        style,
    )
    header = tag("header", tag("p", f"onnxrep {command}"), tag("h1", subject))
    body = tag("body", header, tag("main", *content), tag("footer", f"Written by onnxrep {__version__}"))
    with atomic_write(path) as stream:
        stream.write(_DOCTYPE + b"\n" + tostring(tag("html", head, body, lang="en"), "utf-8", "html") + b"\n")
