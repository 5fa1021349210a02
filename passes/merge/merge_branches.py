from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.regions import (
    LIFTED_OPS,
    SUM_OPS,
    Branch,
    Path,
    channel_axes,
    cheaper_plan,
    in_parallel,
    terms_of,
    trace_branch,
)
from onnxrep.regions.sums import joins_terms, summed_as_before
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.legal import Forbidden, built_legally
from onnxrep.rewrite.rule import rule

MOST_SUBSETS = 32


class Term(NamedTuple):
    place: int
    sign: int
    path: Path


@rule(SUM_OPS)
def merge_branches(node: Node, new: Draft) -> Tensor | None:
    """Merge the summed branches of one source into one operator.

        before:  x -> Conv 3x3 -> BatchNormalization -+
                 x -> Conv 1x1 -> BatchNormalization -+-> Add -> y
                 x -------------> BatchNormalization -+
        after:   x -> Conv 3x3 -> y

    A branch is any chain that `compose-chains` understands, or the source itself; each may start from its own copy of
    a Cast, Pad or reshape. Add, Sub and Sum may nest in any order, and terms that do not belong stay in the sum. The
    branches may differ in kernel, dilation and groups, but need the same stride and the same output size at every
    input size. If merging them all would cost more, those that fit inside another's kernel still merge.
    """
    user, axes = node.output.sole_user, channel_axes(node.output)
    if not axes or node.output.kept or not joins_terms(node) or (user and joins_terms(user) and not user.output.kept):
        return None
    terms, nest = terms_of(node)
    if sum(not tensor.is_constant for tensor, _ in terms) < 2:
        return None
    reasons: list[str] = []
    for axis in axes:
        rest = dict(enumerate(terms))
        merged: dict[int, Tensor] = {}
        for group in _groups(terms, axis, reasons):
            for subset, tensor in _merged_subsets(group, new, reasons):
                merged[max(term.place for term in subset)] = tensor
                for term in subset:
                    del rest[term.place]
        if merged:
            return summed_as_before(new, nest, rest | {place: (tensor, 1) for place, tensor in merged.items()})
    if reasons:
        raise Refusal(reasons[0])
    return None


def _groups(terms: Sequence[tuple[Tensor, int]], axis: int, reasons: list[str]) -> Iterator[list[Term]]:
    """The terms that are exact maps of a common source."""
    branches = {i: trace_branch(tensor, axis) for i, (tensor, _) in enumerate(terms) if not tensor.is_constant}
    by_source: dict[Hashable, list[int]] = defaultdict(list)
    for place, branch in branches.items():
        by_source[branch.source, branch.axis].append(place)
    for places in by_source.values():
        group = []
        for place in places if len(places) > 1 else ():
            try:
                if path := branches[place].path():
                    group.append(Term(place, terms[place][1], path))
            except Refusal as refusal:
                reasons.append(str(refusal))
        if len(group) > 1:
            yield group
    if len(by_source) > 1:
        reasons += _obstacles(list(branches.values()))


def _obstacles(branches: Sequence[Branch]) -> Iterator[str]:
    """Why branches that do come from one source, through operators that look affine, were not traced back to it."""
    reached: dict[Tensor, Branch] = {}
    for branch in branches:
        tensor = branch.source
        for _ in range(8):
            other = reached.setdefault(tensor, branch)
            if other.source is not branch.source:
                for stopped in (b for b in (branch, other) if b.source is not tensor):
                    is_needed = stopped.source.sole_user is None
                    if stopped.obstacle or is_needed:
                        yield stopped.obstacle or f"{stopped.source.name!r} is needed outside the block"
                break
            node = tensor.producer
            if node is None or node.op not in LIFTED_OPS or (node.op in SUM_OPS and not node.inputs[1].is_constant):
                break
            tensor = node.inputs[0]


def _total(terms: Sequence[Term]) -> Path:
    return in_parallel([term.path for term in terms], [term.sign for term in terms])


def _merged(terms: Sequence[Term], new: Draft) -> Tensor | None:
    total = _total(terms)
    emission = cheaper_plan(total, new.context.cost)
    return emission and built_legally(new, emission.build, total.nodes)


def _merged_subsets(group: list[Term], new: Draft, reasons: list[str]) -> Iterator[tuple[list[Term], Tensor]]:
    """All of the terms as one operator, or else each large kernel with those that fit inside it."""
    try:
        if tensor := _merged(group, new):
            yield group, tensor
            return
    except Refusal as refusal:
        reasons.append(str(refusal))
    alike: dict[tuple[object, ...], list[Term]] = defaultdict(list)
    for term in group:
        alike[term.path.affine.axes, term.path.affine.groups, term.path.affine.channels_out].append(term)
    remaining = sorted(alike.values(), key=lambda terms: -terms[0].path.affine.cost.macs)
    for _ in range(MOST_SUBSETS):
        if not remaining:
            return
        largest, *others = remaining
        subset, remaining = [*largest], []
        for terms in others:
            if _fits_inside(terms[0], subset[0]):
                subset += terms
            else:
                remaining.append(terms)
        try:
            if len(subset) > 1 and (tensor := _merged(subset, new)):
                yield subset, tensor
        except Refusal as refusal:
            reasons.append(str(refusal))
            if isinstance(refusal, Forbidden):
                remaining = others


def _fits_inside(small: Term, large: Term) -> bool:
    try:
        return _total([large, small]).affine.cost.macs <= large.path.affine.cost.macs
    except Refusal:
        return False
