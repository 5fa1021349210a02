"""Printing what a run of the pipeline did."""

from __future__ import annotations

from textwrap import wrap

from onnxrep.cli.show import say, show_json, show_table
from onnxrep.present.summary import by_reason, check_lines, operators_in_words, totals_rows
from onnxrep.report import Report


def show_report(report: Report, as_json: bool, quiet: bool, verbose: bool) -> None:
    if as_json:
        show_json(report)
    elif not quiet:
        _show_text(report, verbose)
    for warning in report.warnings:
        say(f"warning: {warning}", err=True)
    for entry in report.fallbacks or ():
        say(f"on the CPU: {entry}", err=True)
    for entry in report.illegal or ():
        say(f"illegal: {entry}", err=True)


def _show_text(report: Report, verbose: bool) -> None:
    for block in report.blocks if verbose else ():
        before, after = map(operators_in_words, (block.before, block.after))
        say(f"{block.made_by} at {block.tensor}: {before} -> {after}")
    show_table(("", "before", "after"), totals_rows(report))
    say()
    if verbose and report.rewrites:
        say("Rewrites: " + ", ".join(f"{name} {count}" for name, count in report.rewrites.items()))
    for reason, nodes in by_reason(report.unmerged).items():
        say(f"Left as it is, because {reason}:")
        for line in wrap(", ".join(nodes), 116, break_long_words=False, break_on_hyphens=False):
            say(f"    {line}")
    for line in (*report.notes, *check_lines(report.check)):
        say(line)
