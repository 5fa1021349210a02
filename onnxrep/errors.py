"""What can go wrong, and the exit status the command line gives for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxrep.report import Difference, Report


class OnnxrepError(Exception):
    """Bad input or usage. The message is one line that names the cause."""

    exit_code = 2


class CannotCheck(OnnxrepError):
    """onnxruntime cannot run a model, or the run gave nothing to compare."""


class Rejected(OnnxrepError):
    """The rewrite ran, but its result is not fit to be written. `report` says what was done."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


class Mismatch(Rejected):
    """The result does not compute what the source does."""

    exit_code = 1

    @property
    def difference(self) -> Difference | None:
        return self.report.check.mismatch if self.report.check else None


class IllegalNodes(Rejected):
    """Nodes remain that the target cannot run."""

    exit_code = 3


class TooMuchDrift(Rejected):
    """An approximation moved the outputs further than allowed."""

    exit_code = 4


class Refusal(Exception):
    """Raised by a rule that matched but will not rewrite. The message is the reason, and goes into the report."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__
