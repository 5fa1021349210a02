"""Run by tpu-mlir's own Python. Each line of its input is a tool's command, and each answer that tool's exit status.

A tool takes seconds to import, so they are imported once and forked.
"""

import json
import os
import runpy
import sys
import traceback


def run_tool(folder: str, tool: str, *words: str) -> int:
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        os.chdir(folder)
        log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.argv = [f"{os.environ['TPUC_ROOT']}/python/tools/{tool}.py", *words]
        runpy.run_path(sys.argv[0], run_name="__main__")
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def main() -> None:
    if "TPUC_ROOT" not in os.environ:
        import tpu_mlir  # noqa: F401

        os.execv(sys.executable, [sys.executable, __file__])  # that import sets the path of its shared libraries
    del sys.path[0]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in ("tools.model_transform", "tools.model_deploy", "tools.model_runner", "transform.OnnxConverter"):
        __import__(module)
    for line in sys.stdin:
        print(run_tool(*json.loads(line)), file=answers, flush=True)


if __name__ == "__main__":
    main()
