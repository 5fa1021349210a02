"""Run by the toolkit's own Python, so it imports nothing of onnxrep's.

Each line of its input names a folder with a job. It answers with a line that holds the job's exit status. A job runs in
a forked process, because the compiler can crash and takes seconds to import.
"""

from __future__ import annotations

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any


def require(status: int | None, step: str) -> None:
    if status:
        raise RuntimeError(f"{step} failed")


def build(job: dict[str, Any]) -> None:
    import numpy as np
    from rknn.api import RKNN

    compiler = RKNN(verbose=True)  # only then does it log its table of layers
    require(compiler.config(**job["config"]), "config")
    require(compiler.load_onnx(job["model"]), "load_onnx")
    require(compiler.build(do_quantization=bool(job["dataset"]), dataset=job["dataset"]), "build")
    require(compiler.export_rknn("model.rknn"), "export_rknn")
    if job["trials"]:
        require(compiler.init_runtime(), "init_runtime")
    for index, files in enumerate(job["trials"]):
        outputs = compiler.inference([np.load(file) for file in files], data_format=["nchw"] * len(files))
        np.savez(f"outputs{index}.npz", *outputs)


def run_in_child(folder: Path) -> int:
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    status = 1
    try:
        os.chdir(folder)  # the compiler drops files where it runs
        log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        build(json.loads(Path("job.json").read_bytes()))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        import ctypes

        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os._exit(status)


def main() -> None:
    del sys.path[0]  # the files beside this one must not hide the toolkit's modules
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import rknn.api  # noqa: F401

    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        print(run_in_child(Path(json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
