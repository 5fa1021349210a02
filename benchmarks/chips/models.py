"""Whole models in the real compiler: the result of `fuse --target` beside the best other route.

    uv run --group peers benchmarks/chips/models.py MODEL.onnx... --chips rk3588,rk3566 [--compare]

The other routes are the export and onnxslim's result, at the same size, cut at the same tensors, converted to the same
opset, and built with whichever of the compiler's rules switched off that takes. Each figure is the lower of the two.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
from compilers import Compilers, Outcome

import onnxrep
from onnxrep.cli.show import show_table


def as_deployed(path: Path, side: int) -> dict[str, Any]:
    """The options that fix a dynamic image's size, and cut off a head that is known."""
    (shapes,) = (each.input_shapes for each in onnxrep.inspect(path))
    declared = {x.name: x.type.tensor_type.shape.dim for x in onnx.load(path).graph.input if x.name in shapes}
    fixed = {name: [n.dim_value or (side if at else 1) for at, n in enumerate(dims)] for name, dims in declared.items()}
    try:
        onnxrep.inspect(path, input_shapes=fixed, cut_head=True)
    except onnxrep.OnnxrepError:
        return {"input_shapes": fixed}
    return {"input_shapes": fixed, "cut_head": True}


def other_routes(path: Path, options: dict[str, Any], opset: int) -> list[onnx.ModelProto]:
    import onnxslim

    export, _ = onnxrep.fuse(path, only=["remove-no-ops"], opset=opset, verify=False, **options)
    return [export, onnxslim.slim(onnx.ModelProto.FromString(export.SerializeToString()))]


def cells(outcome: Outcome) -> list[str]:
    if outcome.error:
        return [outcome.error, "", ""]
    on_cpu = ", ".join(f"{count} {kind}" for kind, count in Counter(outcome.on_cpu).items())
    return [on_cpu or "none", f"{outcome.cycles // 1000:,}", f"{outcome.kilobytes:,}"]


def best(outcomes: list[Outcome]) -> Outcome:
    if not (built := [each for each in outcomes if not each.error]):
        return outcomes[0]
    on_cpu = min((each.on_cpu for each in built), key=len)
    return Outcome("", on_cpu, min(each.cycles for each in built), min(each.kilobytes for each in built))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--chips", default="rk3588")
    parser.add_argument("--side", type=int, default=224, help="of a dynamic image")
    parser.add_argument("--compare", action="store_true", help="also build the other routes")
    arguments, rows = parser.parse_args(), []
    with Compilers() as compilers:
        for path in arguments.models:
            options, routes = as_deployed(path, arguments.side), []
            for chip in arguments.chips.split(","):
                result, report = onnxrep.fuse(path, target=chip, verify=False, **options)
                row = [path.stem + " (cut)" * ("cut_head" in options), chip, str(len(report.fallbacks))]
                row += cells(compilers.build(result, chip))
                if arguments.compare:
                    opset = next(each.version for each in result.opset_import if not each.domain)
                    routes = routes or other_routes(path, options, opset)
                    row += cells(best([compilers.build(route, chip, insists=True) for route in routes]))
                rows.append(row)
                print(*row, sep=" | ", file=sys.stderr, flush=True)
    figures = ["On the CPU", "Kilocycles", "Traffic, KB"]
    others = [f"Other route: {figures[0].lower()}", *figures[1:]] * arguments.compare
    show_table(["Model", "Chip", "Fallbacks reported", *figures, *others], rows, left=2)


if __name__ == "__main__":
    main()
