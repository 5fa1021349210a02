"""The page of passes, from their docstrings."""

from __future__ import annotations

from onnxrep import passes
from onnxrep.passes import built_in


def reference_page() -> str:
    parts = ["# Passes", "This page is the output of `onnxrep passes --markdown`, which reads each pass's docstring."]
    for each in built_in():
        default = ", on by default" if each in passes.DEFAULT else ""
        kind = f"*{'Exact' if each.exact else 'Approximate'}; phase: {each.phase.name.lower()}{default}.*"
        parts += [f"## {each.name}", kind, each.doc]
    return "\n\n".join(parts) + "\n"
