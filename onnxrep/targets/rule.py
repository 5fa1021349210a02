"""What a lowering is: a pass that also sees the target, and fires only on what the target objects to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from onnxrep.errors import Refusal
from onnxrep.graph import FLOATS, Draft, Node, Tensor
from onnxrep.rules import Pass, Phase, rule
from onnxrep.targets.read import load_target
from onnxrep.targets.target import OPERATOR, Target

LONGEST_AXIS, WIDEST_WINDOW = 1 << 24, 1 << 16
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
        if not fires:
            return None
        _require_modest(node, data)
        return self.rewrite(node, new, target)


def _require_modest(node: Node, data: Tensor) -> None:
    """Lowerings lay out arrays along a tensor's axes, and search within a window."""
    longest = max((size or 0 for tensor in (data, node.output) for size in tensor.shape or ()), default=0)
    if longest > LONGEST_AXIS:
        raise Refusal(f"an axis of {longest:,} is too long to lower")
    for name in ("kernel_shape", "strides", "dilations", "pads", "output_padding"):
        if (largest := max(map(abs, node.attrs.get(name, ())), default=0)) > WIDEST_WINDOW:
            raise Refusal(f"{largest:,} in its {name} is too large to lower")


def lowering(
    ops: Iterable[str], mends: Collection[str] = (OPERATOR,), looks_back: bool = False, sinks: bool = False
) -> Callable[[Rewrite], Pass]:
    """One that `sinks` also sees legal nodes, but from the inputs on, to push something toward the outputs."""

    def define(rewrite: Rewrite) -> Pass:
        named = rule(ops, Phase.LOWER, users_first=looks_back)(rewrite)  # type: ignore[arg-type]
        return replace(named, rewrite=Lowering(rewrite, mends, looks_back or sinks))

    return define
