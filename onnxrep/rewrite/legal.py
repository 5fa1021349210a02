"""The driver's veto: no rewrite may leave a node that the target cannot run and no lowering mends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.rewrite.context import Context, Draft, Lowering

_LONGEST_CHAIN, _MOST_REPLACED = 6, 64


class Forbidden(Refusal):
    """The target could not run the result, where it might run that of a smaller rewrite."""


def require_progress(lowering: Lowering, node: Node, draft: Draft, lowerings: Sequence[Lowering]) -> None:
    """What a lowering leaves must be another's to mend."""
    for drafted in draft.nodes:
        for key, reason in draft.context.target.objections(drafted).items():
            if drafted.op == node.op and lowering.answers(drafted, key):
                raise Refusal(reason)
            if not any(other.answers(drafted, key) for other in lowerings):
                raise Refusal(f"the {drafted.op} to replace it would be illegal too: {reason}")


def require_no_harm(node: Node, draft: Draft, results: Sequence[Tensor], lowerings: Sequence[Lowering]) -> None:
    """Any other rewrite may leave what cannot be lowered only in the place of such a node."""
    _require_no_worse(draft.nodes, _replaced(node, draft, results), draft.context, lowerings)


def built_legally(new: Draft, build: Callable[[Draft], Tensor], replaced: Sequence[Node]) -> Tensor:
    """Build one part of a rewrite, or refuse it as the driver would and leave the draft as it was."""
    start = len(new.nodes)
    try:
        result = build(new)
        if new.context.lowerings:
            _require_no_worse(new.nodes[start:], replaced, new.context, new.context.lowerings)
    except Refusal:
        del new.nodes[start:]
        raise
    return result


def _require_no_worse(
    added: Iterable[Node], replaced: Iterable[Node], context: Context, lowerings: Sequence[Lowering]
) -> None:
    stuck = next((each for each in added if not _lowers(each, context, lowerings, _LONGEST_CHAIN)), None)
    if stuck and all(_lowers(each, context, lowerings, _LONGEST_CHAIN) for each in replaced):
        reason = next(iter(context.target.objections(stuck).values()))
        raise Forbidden(f"the target could not run the {stuck.op} that would result: {reason}")


def _lowers(node: Node, context: Context, lowerings: Sequence[Lowering], depth: int) -> bool:
    """Whether it is legal, or a chain of lowerings would make it so. They are tried on drafts that are thrown away."""
    objections = context.target.objections(node)
    for each in lowerings if objections and depth else ():
        if any(each.answers(node, key) for key in objections):
            trial = Draft(node.graph, context, {})
            with suppress(Refusal):
                if each.rewrite(node, trial) and all(_lowers(n, context, lowerings, depth - 1) for n in trial.nodes):
                    return True
    return not objections


def _replaced(anchor: Node, draft: Draft, results: Sequence[Tensor]) -> Iterator[Node]:
    """The nodes between the anchor and the tensors that the draft reads."""
    read = {*results, *(tensor for node in draft.nodes for tensor in node.inputs)}
    nodes = [anchor, *draft.also]
    for node in nodes:
        yield node
        earlier = (t.producer for t in node.inputs if t.producer and t not in read and not t.is_constant)
        nodes += [each for each in earlier if each not in nodes][: _MOST_REPLACED - len(nodes)]
