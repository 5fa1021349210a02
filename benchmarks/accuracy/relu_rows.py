"""The rows of table.py for ReLU."""

import sys
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import Any

from bench import Bench, Prepared, Row

import onnxrep

SOPHGO = "bm1684x"


def _swaps(prepared: Prepared) -> str:
    found = prepared.report.drift
    if found is None:
        return "nothing to swap"
    share = f"{found.swapped} of {found.activations}, {found.elements:.0%} of the elements"
    return f"{share}; {prepared.took}; it predicted {100 * found.agreement:.1f}"


def swapped(bench: Bench, name: str, **options: Any) -> Row:
    prepared = bench.prepared(name, relu=True, **options)
    return bench.run(prepared.model, _swaps(prepared))


def for_sophgo(bench: Bench, name: str, **options: Any) -> Row:
    """A detector, scored under onnxruntime's quantizer and timed by Sophgo's compiler."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "chips"))  # a folder of scripts, not an installed package
    from compilers import Compilers
    from sophgo_models import as_exported

    prepared = bench.prepared(name, relu=True, int8=True, cut_head=True, target=SOPHGO, **options)
    with Compilers() as compilers:
        before, after = (
            compilers.build(each, SOPHGO) for each in (as_exported(bench.options.model, SOPHGO), prepared.model)
        )
    speed = before.error or after.error or f"{before.cycles / 1e6:.3f} ms to {after.cycles / 1e6:.3f}"
    return bench.in_8_bits(prepared.model, f"{speed}; {_swaps(prepared)}")._replace(ending=prepared.model)


ROWS: dict[str, Callable[[Bench], Row]] = {
    "relu-plain": lambda bench: bench.run(onnxrep.fuse(bench.plain, relu=True, max_drift=inf).model),
    "relu-squares": lambda bench: swapped(bench, "relu-squares", budget=0),
    "relu": lambda bench: swapped(bench, "relu"),
    "all-squares": lambda bench: swapped(bench, "all-squares", budget=0, max_drift=inf),
    "all": lambda bench: swapped(bench, "all", budget=bench.options.budget, max_drift=inf),
    "sophgo": lambda bench: for_sophgo(bench, "sophgo"),
    "sophgo-all": lambda bench: for_sophgo(bench, "sophgo-all", max_drift=inf),
}
