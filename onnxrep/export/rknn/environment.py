"""Where rknn-toolkit2 is installed."""

from __future__ import annotations

import os
import shutil

from onnxrep.errors import OnnxrepError
from onnxrep.options import StrPath

VARIABLE = "ONNXREP_RKNN_PYTHON"


def toolkit_python(given: StrPath | None = None) -> str:
    if not (wish := given or os.environ.get(VARIABLE)):
        raise OnnxrepError(f"rknn-toolkit2 is not set up; set {VARIABLE} to a Python that has it")
    if not (found := shutil.which(wish)):
        raise OnnxrepError(f"{wish}, which should be a Python that has rknn-toolkit2, is not a program")
    return os.path.abspath(found)
