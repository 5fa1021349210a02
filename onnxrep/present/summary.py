"""A report in words and rows, for the terminal and the page alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from onnxrep.report import Check, Operator, Report, Unmerged, shape_in_words


def amount(number: float | None, unit: str = "") -> str:
    """Such as `1.36 G` or, with a unit, `33.2 MB`."""
    if number is None:
        return "unknown"
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:.2f} {prefix}{unit}"
    return f"{number:.0f} {unit}".strip()


def totals_rows(report: Report) -> Iterator[tuple[str, str, str]]:
    """What, before and after."""
    before, after = report.before, report.after
    yield "Operators", f"{before.nodes:,}", f"{after.nodes:,}"
    for op in sorted({*before.operators, *after.operators}):
        counts = before.operators.get(op, 0), after.operators.get(op, 0)
        if counts[0] != counts[1] or op == "Conv":
            yield f"  {op}", f"{counts[0]:,}", f"{counts[1]:,}"
    yield "Parameters", amount(before.parameters), amount(after.parameters)
    size = f" at {' and '.join(map(shape_in_words, after.counted_at))}" if after.counted_at else ""
    yield f"Multiply-accumulates{size}", amount(before.macs), amount(after.macs)
    yield "File size", amount(before.file_bytes, "B"), amount(after.file_bytes, "B")


def check_lines(check: Check | None) -> list[str]:
    if check is None:
        return ["The result was not checked."]
    if check.mismatch:
        return [f"Check failed: {check.mismatch}.", *check.notes]
    sizes = [", ".join(map(shape_in_words, feed.values())) for feed in check.input_shapes]
    at = f" at {' and '.join(sizes)}" if any(sizes) else ""
    return [
        f"Check passed on {check.tensors} tensors{at}: largest error {check.max_absolute:.1e} absolute, "
        f"{check.max_relative:.1e} relative (tolerance {check.tolerance:g}).",
        *check.notes,
        *([_unexercised(check.unexercised)] if check.unexercised else []),
    ]


def _unexercised(places: Sequence[str]) -> str:
    more = f" and {len(places) - 3:,} more" if len(places) > 3 else ""
    return f"No input reached {', '.join(places[:3])}{more}; --input-data can give one that does."


def by_reason(entries: Iterable[Unmerged]) -> dict[str, list[str]]:
    nodes = defaultdict(list)
    for entry in entries:
        nodes[entry.reason].append(entry.node)
    return nodes


def operators_in_words(operators: Sequence[Operator]) -> str:
    words = [f"{each.op} {'x'.join(map(str, each.weight))}" if each.weight else each.op for each in operators]
    return ", ".join(words) or "nothing"
