"""Derives a Sophgo target's [costs] from the compiler's run times.

    uv run benchmarks/chips/sophgo_costs.py CHIP...

Each price is the time that a chain of 3x3 convolutions gains from one more operator after each of them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from cases import Net
from compilers import Compilers

CHANNELS, SIDE, LINKS = 64, 80, 4
ELEMENTS = CHANNELS * SIDE * SIDE
Step = Callable[[Net, str, str], str]  # of a convolution's result and its input
PLAIN = ("Relu", "Sigmoid", "HardSwish", "Tanh", "Softplus")
ACTIVATIONS: dict[str, Step] = {
    **{op: lambda n, y, x, op=op: n.op(op, y) for op in PLAIN},
    "LeakyRelu": lambda n, y, x: n.LeakyRelu(y, alpha=0.1),
    "HardSigmoid": lambda n, y, x: n.HardSigmoid(y, alpha=1 / 6, beta=0.5),
    "Elu": lambda n, y, x: n.Elu(y, alpha=1.0),
    "Clip": lambda n, y, x: n.Clip(y, 0.0, 6.0),
    "Swish": lambda n, y, x: n.silu(y),
    "Mish": lambda n, y, x: n.Mul(y, n.Tanh(n.Softplus(y))),
    "Gelu": lambda n, y, x: n.Mul(n.Mul(y, n.Add(n.Erf(n.Div(y, 2**0.5)), 1.0)), 0.5),
}


def measure(compilers: Compilers, chip: str) -> None:
    def time(step: Step = lambda n, y, x: y, channels: int = CHANNELS) -> float:
        """In nanoseconds, for one link."""
        n = Net((1, CHANNELS, SIDE, SIDE), 17)
        x = n.Relu(n.conv(n.x, CHANNELS, channels, 1))
        for _ in range(LINKS):
            x = step(n, n.conv(x, channels, channels), x)
        outcome = compilers.build(n.model(n.conv(x, channels, CHANNELS, 1)), chip)
        return outcome.cycles / LINKS if outcome.cycles else sys.exit(outcome.error or "no run time")

    def added(step: Step) -> float:
        return time(step) - time()

    mac = added(lambda n, y, x: n.conv(n.Relu(y), CHANNELS, CHANNELS)) / (ELEMENTS * CHANNELS * 9)
    print(f"{chip}: {1 / mac:.0f} multiply-accumulates in a nanosecond")
    print(f"traffic = {added(lambda n, y, x: n.Add(y, x)) / mac / (3 * ELEMENTS):.0f}")
    narrow, wide = (
        added(lambda n, y, x, kernel=kernel: n.conv(n.Relu(y), CHANNELS, CHANNELS, kernel, group=CHANNELS))
        for kernel in (3, 5)
    )
    print(f"grouped = {(wide - narrow) / mac / (ELEMENTS * (25 - 9)):.0f}")
    widths = (16, 32, 33, 48, 64, 65, 96, 128)
    print("by channels:", ", ".join(f"{n}: {time(channels=n) / time():.2f}" for n in widths))
    for name, step in ACTIVATIONS.items():
        print(f"{name} = {max(added(step), 0) / mac / ELEMENTS:.0f}", flush=True)


if __name__ == "__main__":
    with Compilers() as running:
        for chip in sys.argv[1:]:
            measure(running, chip)
