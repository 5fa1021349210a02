"""The one ordering that decides whether a rewrite pays."""

from __future__ import annotations

from dataclasses import dataclass

ROUNDING = 1 + 1e-9  # costs at dynamic sizes are fractions of the input's area


@dataclass(frozen=True, slots=True)
class Cost:
    """Multiply-accumulates, activations read and written, and nodes, for one sample."""

    macs: float = 0
    traffic: float = 0
    nodes: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.macs + other.macs, self.traffic + other.traffic, self.nodes + other.nodes)

    def over(self, area: float) -> Cost:
        return Cost(self.macs * area, self.traffic * area, self.nodes)

    @property
    def work(self) -> float:
        return self.macs + self.traffic

    def beats(self, other: Cost) -> bool:
        """Less work, or as much in fewer nodes. Chips trade traffic for arithmetic at different rates, so a
        rewrite that adds arithmetic never pays."""
        if self.macs > other.macs * ROUNDING or self.work > other.work * ROUNDING:
            return False
        return self.work * ROUNDING < other.work or self.nodes < other.nodes

    @staticmethod
    def elementwise(elements: float, operands: int = 1) -> Cost:
        return Cost(elements, (operands + 1) * elements, 1)

    @staticmethod
    def copy(elements: float) -> Cost:
        return Cost(0, 2 * elements, 1)
