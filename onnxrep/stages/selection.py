"""Which passes a run uses."""

from __future__ import annotations

from collections.abc import Sequence

from onnxrep.errors import OnnxrepError
from onnxrep.options import Options
from onnxrep.passes import DEFAULT, built_in
from onnxrep.rewrite.rule import Pass


class Selection:
    """Applies `only` and `skip`."""

    def __init__(self, options: Options) -> None:
        self.only, self.skip = ({_spelled(name) for name in names} for names in (options.only, options.skip))
        self.own = list(options.passes)
        always = {each.name for each in (*DEFAULT, *self.own)}
        unknown = (self.only | self.skip) - always
        if unknown and (unknown := unknown - {each.name for each in built_in()}):
            raise OnnxrepError(f"there is no pass {min(unknown)!r}; `onnxrep passes` lists them")
        optional = self.only - always
        if optional and options.target is None and not options.fits:
            raise OnnxrepError(f"the pass {min(optional)!r} runs only with --target, --relu, --int8 or --int8-friendly")

    def __call__(self, offered: Sequence[Pass]) -> list[Pass]:
        wanted = (each for each in offered if each.name not in self.skip and (not self.only or each.name in self.only))
        return list(dict.fromkeys(wanted))


def _spelled(name: str) -> str:
    return name.strip().lower().replace("_", "-")
