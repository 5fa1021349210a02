"""Following affine operators upstream, to find the regions that are one map."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxrep.algebra import Axis, Cost, add, compose, diagonal, stack
from onnxrep.errors import Refusal
from onnxrep.graph import Node, Tensor
from onnxrep.regions.lift import lift
from onnxrep.regions.moves.lift import lift_probed
from onnxrep.regions.path import Path, epsilon, identity, in_series
from onnxrep.regions.summands import lift_summand
from onnxrep.regions.sums import joins_terms, terms_of

# One look upstream is bounded, which keeps the time linear. What lies deeper is reached once the nearer part is merged.
LONGEST_CHAIN, DEEPEST_NESTING = 10, 2


class Branch(NamedTuple):
    """`steps` lead from `source`, which is shared or not affine, to `end`. `obstacle` is what a user could remove."""

    end: Tensor
    source: Tensor
    axis: int  # of the source's channels
    steps: Sequence[Path]
    obstacle: str | None

    def path(self) -> Path | None:
        return in_series(self.steps) if self.steps else identity(self.source, self.axis)


def steps_into(tensor: Tensor, axis: int, depth: int = 0, in_sum: bool = False) -> Iterator[Path]:
    """The affine steps that lead to a tensor, last first, for as long as nothing else needs what lies between.

    Only `in_sum` do they include the maps that `plan_sum` alone can emit.
    """
    graph = tensor.graph
    for _ in range(LONGEST_CHAIN):
        node = tensor.producer
        if node is None or tensor.is_constant or tensor.graph is not graph:
            return
        step = lift_summand(node, axis) if in_sum else None
        step = step or lift(node, axis) or lift_probed(tensor, axis) or _lift_join(node, axis, depth, in_sum)
        if step is None:
            return
        yield step
        tensor, axis = step.source, step.axis_in
        if tensor.pins or len(tensor.users) > len(step.nodes) or not set(step.nodes).issuperset(tensor.users):
            return


def trace_branch(end: Tensor, axis: int, depth: int = 0, in_sum: bool = False) -> Branch:
    """One input of a sum or Concat, back to where it left the other branches."""
    steps, obstacle = [], None
    try:
        for step in steps_into(end, axis, depth, in_sum) if end.sole_user else ():
            steps.append(step)
    except Refusal as refusal:
        obstacle = str(refusal)
    source, axis = (steps[-1].source, steps[-1].axis_in) if steps else (end, axis)
    return Branch(end, source, axis, steps[::-1], obstacle)


def in_parallel(paths: Sequence[Path], signs: Sequence[int]) -> Path:
    """The sum of paths from one source. Its cost counts one addition for each path after the first."""
    affine = add([path.affine for path in paths], signs, epsilon(paths[0].source))
    additions = Cost.elementwise(affine.elements_out, operands=2).over(len(paths) - 1)
    return _joined(paths, paths[0]._replace(affine=affine, cost=additions, nodes=()))


def _averaged(total: Path, count: int) -> Path:
    found = total.affine
    axes = [Axis(axis.size and axis.extent(axis.size)) for axis in found.axes]
    return total._replace(affine=compose(found, diagonal(found.channels_out, axes, 1 / count), epsilon(total.source)))


def _joined(paths: Sequence[Path], join: Path) -> Path:
    nodes = [*(node for path in paths for node in path.nodes), *join.nodes]
    return join._replace(cost=sum((path.cost for path in paths), join.cost), nodes=nodes)


def _uncut(tensor: Tensor) -> Tensor:
    return tensor.producer.inputs[0] if tensor.producer and tensor.producer.op == "Slice" else tensor


def _past_shared_slice(branch: Branch) -> Branch:
    """A simplifier lets the four parts of a Focus share the two Slices of its rows."""
    node = branch.source.producer
    step = lift(node, branch.axis) if node and node.op == "Slice" else None
    return branch._replace(source=step.source, steps=[step._replace(cost=Cost()), *branch.steps]) if step else branch


def _lift_join(node: Node, axis: int, depth: int, in_sum: bool) -> Path | None:
    """A sum, Mean or channel Concat as one step, if all of its inputs are maps of one source."""
    is_concat = node.op == "Concat" and node.attrs["axis"] % (node.output.rank or 1) == axis
    if depth >= DEEPEST_NESTING or not (is_concat or node.op == "Mean" or joins_terms(node)):
        return None
    terms, nodes = ([(tensor, 1) for tensor in node.inputs], [node]) if is_concat else terms_of(node)
    branches: list[Branch] = []
    for tensor, _ in terms:
        branches.append(trace_branch(tensor, axis, depth + 1, in_sum))
        first, last = branches[0], branches[-1]
        is_shared = len(first.source.users) > 1 or first.source.sole_user is None
        meet = last.source is first.source or (is_concat and _uncut(last.source) is _uncut(first.source))
        if not (is_shared and meet and last.axis == first.axis):
            return None
    if len({branch.source for branch in branches}) > 1:
        branches = [_past_shared_slice(branch) for branch in branches]
        if len({branch.source for branch in branches}) > 1:
            return None
    paths = [path for branch in branches if (path := branch.path())]
    if len(paths) < len(terms):
        return None
    if not is_concat:
        total = in_parallel(paths, [sign for _, sign in terms])
        total = _averaged(total, len(node.inputs)) if node.op == "Mean" else total
        return total._replace(nodes=[*total.nodes, *nodes])
    affine = stack([path.affine for path in paths])
    return _joined(paths, paths[0]._replace(affine=affine, cost=Cost.copy(affine.elements_out), nodes=nodes))
