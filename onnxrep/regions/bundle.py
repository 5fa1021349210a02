"""The tensors between some layers and the next ones, which can lose a channel only together."""

from __future__ import annotations

import numpy as np

from onnxrep.graph import Node, Tensor
from onnxrep.ops.linear import Linear
from onnxrep.regions.carriers import Axes, carried, cut_of, is_depthwise, joins_channels, layer_at, width


class Bundle:
    """A channel has one number in `channels`, whichever tensors it passes through or is added to."""

    def __init__(self, seed: Tensor, axis: int) -> None:
        self.axes: Axes = {seed: axis}
        self.carriers: dict[Node, Axes] = {}
        self.writers: dict[Tensor, Linear] = {}
        self.readers: list[Linear] = []
        self.measures: list[Node] = []
        self.fixed: set[Tensor] = set()  # needed whole, or made by something that cannot make less
        self.is_consistent = True  # no tensor has its channels on two axes
        self.channels: dict[Tensor, np.ndarray] = {}
        self.count = 0
        tensors = [seed]
        for tensor in tensors:
            if tensor.pins or tensor.kept or tensor.producer is None:
                self.fixed.add(tensor)
            for node in filter(None, (tensor.producer, *tensor.users)):
                tensors += self._visit(node, tensor) if node.graph is seed.graph else self._fix(tensor)
        self.carriers = dict(sorted(self.carriers.items(), key=lambda pair: pair[0].rank))
        if self.is_consistent:
            self._number()

    def _fix(self, tensor: Tensor) -> list[Tensor]:
        self.fixed.add(tensor)
        return []

    def _visit(self, node: Node, tensor: Tensor) -> list[Tensor]:
        """Returns the tensors that are new."""
        axis, layer = self.axes[tensor], layer_at(node)
        if node.op == "Shape" and tensor is not node.output:
            self.measures.append(node)
            return []
        if layer and not is_depthwise(layer):
            if axis != layer.channel_axis % (tensor.rank or 1):
                return self._fix(tensor)
            if tensor is node.output:
                self.writers[tensor] = layer
            else:
                self.readers.append(layer)
            return []
        if self.carriers.get(node, {}).get(tensor) == axis:
            return []
        if (axes := carried(node, tensor, axis)) is None:
            return self._fix(tensor)
        self.is_consistent &= node not in self.carriers and all(self.axes.get(x, a) == a for x, a in axes.items())
        self.carriers[node] = axes
        fresh = {x: a for x, a in axes.items() if x not in self.axes}
        self.axes |= fresh
        return list(fresh)

    def _number(self) -> None:
        for tensor, axis in self.axes.items():
            if tensor.producer not in self.carriers:
                self.channels[tensor] = self.count + np.arange(width(tensor, axis))
                self.count += width(tensor, axis)
        ties = []
        for node, axes in self.carriers.items():
            axis, parts = axes[node.output], [self.channels[x] for x in node.inputs if x in axes]
            if joins_channels(node, axis):
                self.channels[node.output] = np.concatenate(parts)
            elif cuts := cut_of(node, axis):
                self.channels.update((x, parts[0][cut]) for x, cut in zip(node.outputs, cuts))
            else:
                ties += [(parts[0], other) for other in parts[1:]]
                self.channels.update((x, parts[0].repeat(width(x, axis) // len(parts[0]))) for x in node.outputs)
        lowest = np.arange(self.count)
        while any((lowest[a] != lowest[b]).any() for a, b in ties):
            for a, b in ties:
                np.minimum.at(lowest, a, lowest[b])
                np.minimum.at(lowest, b, lowest[a])
        self.channels = {tensor: lowest[numbers] for tensor, numbers in self.channels.items()}
