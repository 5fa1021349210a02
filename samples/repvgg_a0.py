"""Write RepVGG-A0 as it is trained, with seeded weights and without torch: `python repvgg_a0.py OUT.onnx`.

The architecture is that of Ding et al., "RepVGG: Making VGG-style ConvNets Great Again" (2021).
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

STAGES = ((48, 1), (48, 2), (96, 4), (192, 14), (1280, 1))  # channels, blocks
CLASSES = 1000


class Builder:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def op(self, op: str, *inputs: str | np.ndarray, **attrs: Any) -> str:
        name = f"{op.lower()}{len(self.nodes)}"
        names = [each if isinstance(each, str) else self.weight(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [name], name, **attrs))
        return name

    def weight(self, values: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(values.astype(np.float32), f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]))

    def norm(self, x: str, channels: int) -> str:
        gamma, variance = self.rng.uniform(0.5, 1, (2, channels))
        beta, mean = self.rng.normal(0, 0.1, (2, channels))
        return self.op("BatchNormalization", x, gamma * 0.8, beta, mean, variance)

    def block(self, x: str, before: int, after: int, stride: int) -> str:
        def branch(side: int) -> str:
            kernel = self.random(after, before, side, side)
            return self.norm(self.op("Conv", x, kernel, strides=[stride] * 2, pads=[side // 2] * 4), after)

        total = self.op("Add", branch(3), branch(1))
        return self.op("Relu", self.op("Add", total, self.norm(x, before)) if stride == 1 else total)

    def model(
        self, input_shape: Sequence[int | str], output: str, output_shape: Sequence[int | str]
    ) -> onnx.ModelProto:
        model = helper.make_model(
            onnx.GraphProto(name="repvgg"), opset_imports=[helper.make_opsetid("", 13)], ir_version=7
        )
        model.graph.input.append(helper.make_tensor_value_info("images", TensorProto.FLOAT, input_shape))
        model.graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, output_shape))
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.weights)
        return model


def build() -> onnx.ModelProto:
    net, x, channels = Builder(), "images", 3
    for width, blocks in STAGES:
        for index in range(blocks):
            x, channels = net.block(x, channels, width, stride=1 if index else 2), width
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    logits = net.op("Gemm", pooled, net.random(CLASSES, channels), np.zeros(CLASSES), transB=1)
    return net.model(["batch", 3, 224, 224], logits, ["batch", CLASSES])


if __name__ == "__main__":
    onnx.save(build(), sys.argv[1] if len(sys.argv) > 1 else "repvgg_a0.onnx")
