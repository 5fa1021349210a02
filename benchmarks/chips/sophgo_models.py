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


def as_exported(path: Path, chip: str) -> onnx.ModelProto:
    export, opset = onnx.load(path), load_target(chip).limits["max_opset"]
    if next(each.version for each in export.opset_import if not each.domain) > opset:
        return onnxrep.fuse(export, only=["remove-no-ops"], opset=opset).model
    return export


def main(chip: str, *paths: str) -> None:
    with Compilers() as compilers:
        for path in map(Path, paths):
            export, options = as_exported(path, chip), as_deployed(path, 224)
            result, _ = onnxrep.fuse(path, target=chip, **options)
            before, after = (in_words(compilers.build(each, chip)) for each in (export, result))
            print(f"{path.stem}{' (cut)' * ('cut_head' in options)} on {chip}: {before} -> {after}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
