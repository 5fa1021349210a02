"""What a lowering is: a pass that also sees the target, and fires only on what the target objects to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from onnxrep.graph import FLOATS, Draft, Node, Tensor
from onnxrep.rules import Pass, Phase, rule
from onnxrep.targets.read import load_target
from onnxrep.targets.target import OPERATOR, Target

Result = Tensor | Sequence[Tensor] | None
Rewrite = Callable[[Node, Draft, Target], Result]


@cache
def _default_target() -> Target:
    return load_target("nnie")


@dataclass(frozen=True)
class Lowering:
    """Run alone, as any other pass can be, it lowers for NNIE."""

    rewrite: Rewrite
    mends: Collection[str]  # the objections that it answers
    looks_back: bool  # it also fires on a legal node, to absorb illegal ones before it

    def __call__(self, node: Node, new: Draft, target: Target | None = None) -> Result:
        target, data = target or _default_target(), next((x for x in node.inputs if not x.is_constant), None)
        if data is None or data.dtype not in FLOATS or data.shape is None or 0 in (data.size, node.output.size):
            return None
        fires = self.looks_back or any(key in self.mends for key in target.objections(node))
        return self.rewrite(node, new, target) if fires else None


def lowering(
    ops: Iterable[str], mends: Collection[str] = (OPERATOR,), looks_back: bool = False
) -> Callable[[Rewrite], Pass]:
    def define(rewrite: Rewrite) -> Pass:
        named = rule(ops, Phase.LOWER, users_first=looks_back)(rewrite)  # type: ignore[arg-type]
        return replace(named, rewrite=Lowering(rewrite, mends, looks_back))

    return define
