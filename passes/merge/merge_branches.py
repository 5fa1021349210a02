from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxrep.errors import Refusal
from onnxrep.graph import FLOATS, Node, Tensor
from onnxrep.regions import (
    SUM_OPS,
    Branch,
    Path,
    channel_axes,
    in_parallel,
    terms_of,
    trace_branch,
)
from onnxrep.regions.obstacles import why_apart
from onnxrep.regions.summands import plan_sum
from onnxrep.regions.sums import joins_terms, summed_as_before
from onnxrep.rewrite.context import Draft
from onnxrep.rewrite.legal import Forbidden, built_legally
from onnxrep.rewrite.rule import rule

MOST_SUBSETS = 32


class Term(NamedTuple):
    place: int
    sign: int
    path: Path


@rule(SUM_OPS | {"Mean"})
def merge_branches(node: Node, new: Draft) -> Tensor | None:
    """Merge the summed branches of one source into one operator.

        before:  x -> Conv 3x3 -> BatchNormalization -+
                 x -> Conv 1x1 -> BatchNormalization -+-> Add -> y
                 x -------------> BatchNormalization -+
        after:   x -> Conv 3x3 -> y

    A branch is any chain that `compose-chains` understands, or the source itself; each may start from its own copy of
    a Cast, Pad or reshape. It may also hold a ConvTranspose, or pad in reflect, edge or wrap mode. Add, Sub, Sum and
    Mean may nest in any order, and terms that do not belong stay in the sum. The branches may differ in kernel,
    dilation and groups, but need the same stride, the same kind of border and the same output size at every input
    size. If merging them all would cost more, those that fit inside another's kernel still merge.
    """
    user, is_mean = node.output.sole_user, node.op == "Mean"
    is_root = is_mean or (joins_terms(node) and not (user and joins_terms(user) and not user.output.kept))
    if not is_root or node.output.kept or node.output.dtype not in (*FLOATS, 0):
        return None
    terms, nest = terms_of(node)
    if sum(not tensor.is_constant for tensor, _ in terms) < 2:
        return None
    reasons: list[str] = []
    traced: list[list[Branch]] = []
    for axis in channel_axes(node.output):
        branches = {i: trace_branch(x, axis, in_sum=True) for i, (x, _) in enumerate(terms) if not x.is_constant}
        traced.append(list(branches.values()))
        rest = dict(enumerate(terms))
        merged: dict[int, Tensor] = {}
        for group in _groups(terms, branches, reasons):
            for subset, tensor in _merged_subsets(node, group, new, reasons):
                merged[max(term.place for term in subset)] = tensor
                for term in subset:
                    del rest[term.place]
        if merged:
            total = summed_as_before(new, nest, rest | {place: (tensor, 1) for place, tensor in merged.items()})
            return new.op("Div", total, np.array(len(node.inputs), np.float64)) if is_mean else total
    if reason := next(iter(reasons), None) or why_apart([tensor for tensor, _ in terms], traced):
        raise Refusal(reason)
    return None


def _groups(
    terms: Sequence[tuple[Tensor, int]], branches: Mapping[int, Branch], reasons: list[str]
) -> Iterator[list[Term]]:
    """The terms that are exact maps of a common source."""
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


def _total(terms: Sequence[Term]) -> Path:
    return in_parallel([term.path for term in terms], [term.sign for term in terms])


def _merged(root: Node, terms: Sequence[Term], new: Draft) -> Tensor | None:
    total = _total(terms)
    # With its sum, so that a padded pool beside another term is not taken for that pool alone.
    emission = plan_sum(total._replace(nodes=[*total.nodes, root]), new.context.cost)
    return emission and built_legally(new, emission.build, total.nodes)


def _merged_subsets(
    root: Node, group: list[Term], new: Draft, reasons: list[str]
) -> Iterator[tuple[list[Term], Tensor]]:
    """All of the terms as one operator, or else each large kernel with those that fit inside it."""
    try:
        if tensor := _merged(root, group, new):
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
            if len(subset) > 1 and (tensor := _merged(root, subset, new)):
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
