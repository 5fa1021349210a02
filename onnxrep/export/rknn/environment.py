"""Where rknn-toolkit2 is installed, and installing it there."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from onnxrep.errors import OnnxrepError
from onnxrep.options import StrPath

VARIABLE, VERSION = "ONNXREP_RKNN_PYTHON", "2.5.0"
# In place of the toolkit's own list, which asks for an old torch and an OpenCV that needs a screen.
REQUIREMENTS = (
    *("torch==2.13.0", "numpy<=1.26.4", "onnx==1.18.0", "onnxruntime<1.24", "protobuf==4.25.4", "setuptools<80"),
    *("opencv-python-headless<4.12", "fast-histogram", "psutil", "ruamel.yaml", "scipy", "tqdm"),
)
_FINISHED = "onnxrep-finished"  # a file that an interrupted setup lacks


def home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "onnxrep", f"rknn-toolkit2-{VERSION}")


def toolkit_python(given: StrPath | None = None) -> str:
    """The one that is named, or else the one that was set up, or else our own if it has the toolkit."""
    _require_linux()
    if wish := given or os.environ.get(VARIABLE):
        if not (found := shutil.which(wish)):
            raise OnnxrepError(f"{wish}, which should be a Python that has rknn-toolkit2, is not a program")
        return os.path.abspath(found)
    if (home() / _FINISHED).exists() and (python := home() / "bin/python").exists():
        return str(python)
    if (spec := find_spec("rknn")) and any(
        Path(each, "api").is_dir() for each in spec.submodule_search_locations or ()
    ):
        return sys.executable
    raise OnnxrepError(
        f"rknn-toolkit2 is not installed; run onnxrep rknn --setup, or set {VARIABLE} to a Python that has it"
    )


def set_up() -> Path:
    """Install the toolkit in an environment of its own, with pip as the user has configured it. Returns its Python."""
    _require_linux()
    if sys.version_info >= (3, 13):
        raise OnnxrepError(
            "rknn-toolkit2 needs Python 3.12 or older; in onnxrep's folder, run "
            "uvx --python 3.12 --from . onnxrep rknn --setup"
        )
    python = home() / "bin/python"
    install: list[StrPath] = [python, "-m", "pip", "install"]
    (home() / _FINISHED).unlink(missing_ok=True)
    steps: dict[str, list[StrPath]] = {
        "make an environment": [sys.executable, "-m", "venv", home()],
        "install what rknn-toolkit2 needs": [*install, "--no-warn-conflicts", *REQUIREMENTS],
        "install rknn-toolkit2": [*install, "--no-deps", f"rknn-toolkit2=={VERSION}"],
        "import rknn-toolkit2": [python, "-I", "-c", "import rknn.api"],
    }
    for step, command in steps.items():
        if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
            raise OnnxrepError(f"could not {step} in {home()}; the cause is printed above")
    (home() / _FINISHED).touch()
    return python


def _require_linux() -> None:
    if sys.platform != "linux":
        raise OnnxrepError("rknn-toolkit2 runs only on Linux; here, fuse --target writes the ONNX model for it")
