"""Every built-in pass, and which of them a run uses."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from importlib import import_module

from onnxrep import passes
from onnxrep.errors import OnnxrepError
from onnxrep.options import Options
from onnxrep.rules import Pass


def built_in() -> list[Pass]:
    """By phase, and the default ones in the order in which they run."""
    names = [module.name for module in pkgutil.iter_modules(passes.__path__)]
    found = [getattr(import_module(f"onnxrep.passes.{name}"), name) for name in names]
    return sorted(dict.fromkeys([*passes.DEFAULT, *found]), key=lambda each: each.phase)


class Selection:
    """Applies `only` and `skip`."""

    def __init__(self, options: Options) -> None:
        self.only, self.skip = ({_spelled(name) for name in names} for names in (options.only, options.skip))
        self.own = list(options.passes)
        always = {each.name for each in (*passes.DEFAULT, *self.own)}
        unknown = (self.only | self.skip) - always
        if unknown and (unknown := unknown - {each.name for each in built_in()}):
            raise OnnxrepError(f"there is no pass {min(unknown)!r}; `onnxrep passes` lists them")
        optional = self.only - always
        if optional and options.target is None and not (options.relu or options.int8_friendly):
            raise OnnxrepError(f"the pass {min(optional)!r} runs only with --target, --relu or --int8-friendly")

    def __call__(self, offered: Sequence[Pass]) -> list[Pass]:
        wanted = (each for each in offered if each.name not in self.skip and (not self.only or each.name in self.only))
        return list(dict.fromkeys(wanted))


def _spelled(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def reference_page() -> str:
    parts = ["# Passes", "This page is the output of `onnxrep passes --markdown`, which reads each pass's docstring."]
    for each in built_in():
        default = ", on by default" if each in passes.DEFAULT else ""
        kind = f"*{'Exact' if each.exact else 'Approximate'}; phase: {each.phase.name.lower()}{default}.*"
        parts += [f"## {each.name}", kind, each.doc]
    return "\n\n".join(parts) + "\n"
