"""How far a change moves a network, and which changes matter most when they are tried one at a time."""

from __future__ import annotations

from collections.abc import Iterable

from onnxrep.fit.drift import Arrays, drift
from onnxrep.fit.network import Network, Variant


class Trial:
    """Keeps some feeds with the original's results, and measures any variant's drift on them."""

    def __init__(self, network: Network, feeds: Iterable[Arrays]) -> None:
        self._network, self._feeds = network, list(feeds)
        self._expected = list(map(network.runner(Variant(), network.ends), self._feeds))

    def __call__(self, variant: Variant) -> float:
        runner = self._network.runner(variant, self._network.ends)
        return drift(zip(self._expected, map(runner, self._feeds)), self._network.ends)
