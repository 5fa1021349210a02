"""Builds one small graph for each operator and limit in the real compiler, and shows where a target file disagrees.

    uv run benchmarks/chips/limits.py CHIP... [--only PATTERN] [--lowered]

With --lowered it builds what `fuse --target` makes of each graph, and holds the report against the compiler.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter

from cases import CASES
from compilers import Compilers

import onnxrep


def verdict(fails: object, falls_back: object) -> str:
    return "does not build" if fails else "on the CPU" if falls_back else "on the NPU"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chips", nargs="+")
    parser.add_argument("--only", default="", help="the cases whose names match")
    parser.add_argument("--lowered", action="store_true")
    arguments, disagreements = parser.parse_args(), 0
    with Compilers() as compilers:
        for chip in arguments.chips:
            tally: Counter[str] = Counter()
            for name in filter(re.compile(arguments.only).search, CASES):
                model = CASES[name]()
                if arguments.lowered:
                    result, said = onnxrep.fuse(model, target=chip, allow_illegal=True, verify=False)
                    model = result if said.rewrites else model
                else:
                    (said,) = onnxrep.inspect(model, target=chip)
                outcome = compilers.build(model, chip)
                expected, found = verdict(said.illegal, said.fallbacks), verdict(outcome.error, outcome.on_cpu)
                tally[found] += 1
                if expected != found:
                    disagreements += 1
                    detail = outcome.error or ", ".join(outcome.on_cpu)
                    print(f"{chip}: {name}: the target says {expected}, and the compiler {found}. {detail}", flush=True)
            print(f"{chip}: {tally.total()} graphs, " + ", ".join(f"{n} {what}" for what, n in tally.most_common()))
    print(f"{disagreements} disagreements")
    return bool(disagreements)


if __name__ == "__main__":
    sys.exit(main())
