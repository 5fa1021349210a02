"""Timing a command as a whole process, and the models to time it on."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

SAMPLES = Path(__file__).parent.parent / "samples"


class Usage(NamedTuple):
    seconds: float
    megabytes: float  # at the peak
    status: int


def program(name: str) -> Path:
    """A command of the environment that runs the benchmark."""
    return Path(sys.executable).with_name(name)


def measure(command: Sequence[str | Path], timeout: float = 600) -> Usage:
    """Under GNU time, since a child of this process would start with its parent's peak memory."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.NamedTemporaryFile("r") as usage:
        start = time.perf_counter()
        done = subprocess.run(
            ["/usr/bin/time", "-f", "%M", "-o", usage.name, "timeout", str(timeout), *command],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
        )
        return Usage(time.perf_counter() - start, int(usage.read().split()[-1]) / 1024, done.returncode)


@contextmanager
def sample_models() -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory() as folder:
        repvgg = Path(folder, "repvgg_a0.onnx")
        subprocess.run([sys.executable, SAMPLES / "repvgg_a0.py", repvgg], check=True)
        yield [SAMPLES / "yolov5_repvgg" / "detector.onnx", repvgg]
