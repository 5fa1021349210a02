"""Sophgo's estimate of the run time of whole models, as exported and after `fuse --target`.

    uv run benchmarks/chips/sophgo_models.py CHIP MODEL.onnx...

A head that is known is cut in the second only. An export is converted to the target's opset if it is past it.
"""

import sys
from pathlib import Path

import onnx
from compilers import Compilers, Outcome
from models import as_deployed

import onnxrep
from onnxrep.targets.read import load_target


def in_words(outcome: Outcome) -> str:
    return outcome.error or ", ".join(outcome.on_cpu) or f"{outcome.cycles / 1e6:.3f} ms"


def main(chip: str, *paths: str) -> None:
    opset = load_target(chip).limits["max_opset"]
    with Compilers() as compilers:
        for path in map(Path, paths):
            export, options = onnx.load(path), as_deployed(path, 224)
            if next(each.version for each in export.opset_import if not each.domain) > opset:
                export, _ = onnxrep.fuse(export, only=["remove-no-ops"], opset=opset)
            result, _ = onnxrep.fuse(path, target=chip, **options)
            before, after = (in_words(compilers.build(each, chip)) for each in (export, result))
            print(f"{path.stem}{' (cut)' * ('cut_head' in options)} on {chip}: {before} -> {after}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
