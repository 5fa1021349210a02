"""Printing. Names from a model are text: never markup, and never control codes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import click

from onnxrep.present.text import printable


def say(text: str = "", err: bool = False) -> None:
    click.echo(printable(text), err=err)


def show_json(result: Any) -> None:
    import json

    from onnxrep.report import plain

    click.echo(json.dumps(plain(result), indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns hold text, and the others figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(printable(title)), justify="left" if index < left else "right", overflow="fold")
    console, cells = Console(), [[printable(cell) for cell in row] for row in rows]
    if not console.is_terminal:  # nothing wraps, and rich lays out one tall row much faster than many
        console.size, cells = (100_000, 25), [["\n".join(column) for column in zip(*cells)]]
    for row in cells:
        table.add_row(*map(Text, row))
    console.print(table)
