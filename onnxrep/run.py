"""The state that the stages of one `fuse` share."""

from __future__ import annotations

from collections.abc import Sequence

from onnxrep.catalogue import Selection
from onnxrep.driver import Driver
from onnxrep.errors import CannotCheck, Mismatch
from onnxrep.graph import Model, Snapshot, snapshot
from onnxrep.measure import totals
from onnxrep.options import Options
from onnxrep.report import Report
from onnxrep.rules import Pass


class Run:
    """`reference` is what the model must still equal; it is None when the check is off."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.options = model, options
        self.select = Selection(options)
        self.driver = Driver(model)
        before = totals(model, model.file_bytes, options.test_input_shapes)
        self.report = Report(before, before, notes=model.notes, warnings=model.warnings)
        self.reference: Snapshot | None = None

    def apply(self, passes: Sequence[Pass]) -> None:
        """Run those of the passes that the user has not switched off, until none matches."""
        self.driver.run(self.select(passes))

    def rebase(self) -> None:
        """Take the model as it is now for the reference, after a change that is meant to alter what it computes."""
        self.reference = snapshot(self.model) if self.options.verify else None

    def check(self, result: Snapshot | None = None) -> None:
        """Compare the model with the reference, and add the outcome to the report. Raises Mismatch."""
        if self.reference is None:
            return
        from onnxrep.check import Inputs, check, require_runnable, watch_list

        options = self.options
        inputs = Inputs.for_model(self.model, options.test_input_shapes, options.input_data)
        try:
            require_runnable(self.model)
            result = result or snapshot(self.model)
            outcome = check(self.reference, result, watch_list(self.model), inputs, options.tolerance)
        except CannotCheck as error:
            raise CannotCheck(f"{str(error).rstrip('.')}. Pass --no-verify to go on without the check") from None
        self.report.check = outcome.after(self.report.check)
        if outcome.mismatch:
            raise Mismatch(f"the result differs from the source: {outcome.mismatch}", self.summarise(result))

    def summarise(self, result: Snapshot | None = None) -> Report:
        """Bring the report up to date with the model."""
        report, driver = self.report, self.driver
        report.after = totals(self.model, (result or snapshot(self.model)).byte_size, self.options.test_input_shapes)
        report.rewrites, report.blocks, report.unmerged = dict(driver.rewrites), driver.blocks, driver.unmerged
        return report
