"""A report's rewrites, grouped by their wiring, so that each kind is shown once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter

from onnxrep.report import Block, Operator


def by_kind(blocks: Iterable[Block]) -> list[list[Block]]:
    """Blocks that differ only in names and channel counts, with the most intricate kind first."""
    wirings: dict[object, int] = {}
    kinds = defaultdict(list)
    for block in blocks:
        kinds[block.made_by, _wiring(block.before, wirings), _wiring(block.after, wirings)].append(block)
    return sorted(kinds.values(), key=lambda alike: (-len(alike[0].before), -len(alike)))


def _wiring(operators: Sequence[Operator], known: dict[object, int]) -> tuple[int, ...]:
    """A number for each operator, which stands for what it is and for everything that leads to it."""
    numbers: dict[str, int] = {}
    for each in in_order(operators):
        sources = sorted(numbers.get(name, -1) for name in each.inputs)
        numbers |= dict.fromkeys(written(each), known.setdefault((title(each), *sources), len(known)))
    return tuple(sorted(numbers.values()))


def in_order(operators: Sequence[Operator]) -> list[Operator]:
    """Each after those that it reads."""
    writers = {name: index for index, each in enumerate(operators) for name in written(each)}
    needs = {index: [writers[name] for name in each.inputs if name in writers] for index, each in enumerate(operators)}
    return [operators[index] for index in TopologicalSorter(needs).static_order()]


def written(operator: Operator) -> list[str]:
    return [operator.output, *operator.other_outputs]


def title(operator: Operator) -> str:
    """Such as `Conv 3x3`."""
    kernel = (operator.weight or ())[2:] if operator.op.startswith("Conv") else ()
    return f"{operator.op} {'x'.join(str(size or '?') for size in kernel)}".strip()


def tally(operators: Sequence[Operator]) -> str:
    """Such as `Conv 3x3, Conv 1x1, 3 BatchNormalization, 2 Add`."""
    counts = Counter(map(title, in_order(operators)))
    return ", ".join(f"{count} {name}" if count > 1 else name for name, count in counts.items()) or "nothing"
