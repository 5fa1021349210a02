"""What a rule may know besides its node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxrep.graph import Builder, Graph
from onnxrep.targets.target import ANY_CHIP, Target


@dataclass(frozen=True)
class Context:
    target: Target = ANY_CHIP
    fitted: Mapping[str, Any] = field(default_factory=dict)  # what calibration chose, by the name of a node's output


class Draft(Builder):
    """Builds the nodes and constants of one rewrite. `memo` is the rule's own, for one sweep over one graph."""

    def __init__(self, graph: Graph, context: Context, memo: dict[Any, Any]) -> None:
        super().__init__(graph)
        self.context, self.memo = context, memo
