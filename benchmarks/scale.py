"""Time and memory of `fuse` from 1,000 to 100,000 nodes, and with `--large` on a model of over 2 GB."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import save_external_data, set_external_data
from processes import SAMPLES, measure, program

from onnxrep.cli.show import show_table

sys.path.append(str(SAMPLES))
from repvgg_a0 import Builder  # noqa: E402

CHANNELS = 4


def stacked_blocks(net: Builder, nodes: int, channels: int = CHANNELS) -> str:
    x = "images"
    while len(net.nodes) < nodes:
        x = net.op("Tanh", net.block(x, channels, channels, stride=1))
    return x


def one_chain(net: Builder, nodes: int) -> str:
    x = "images"
    while len(net.nodes) < nodes:
        x = net.op("Add", net.op("Conv", x, np.eye(CHANNELS)[::-1, :, None, None]), np.array(2.0**-10))
    return x


def one_sum(net: Builder, nodes: int) -> str:
    total = "images"
    while len(net.nodes) < nodes:
        total = net.op("Add", total, net.op("Conv", "images", net.random(CHANNELS, CHANNELS, 3, 3), pads=[1] * 4))
    return total


def row(name: str, path: Path) -> list[str]:
    cells = [name]
    for flags in (["--no-verify"], []):
        usage = measure([program("onnxrep"), "fuse", path, path.with_name("out.onnx"), *flags])
        cells += [f"exit {usage.status}" if usage.status else f"{usage.seconds:.1f}", f"{usage.megabytes:,.0f}"]
    print(*cells, file=sys.stderr)
    return cells


class StreamingBuilder(Builder):
    """Appends each weight to a data file, so that the model is never in memory."""

    def __init__(self, data: Path) -> None:
        super().__init__()
        self.data = data

    def weight(self, values: np.ndarray) -> str:
        name = super().weight(values)
        tensor = self.weights.pop()
        set_external_data(tensor, self.data.name)
        self.data.touch()
        save_external_data(tensor, str(self.data.parent))
        tensor.ClearField("raw_data")
        self.weights.append(
            onnx.TensorProto.FromString(tensor.SerializeToString())
        )  # protobuf frees only whole messages
        return name


def save(net: Builder, output: str, channels: int, path: Path) -> None:
    dims = [1, channels, 4, 4]
    onnx.save(net.model(dims, output, dims), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    parser.add_argument("--large", action="store_true", help="needs 8 GB of memory and 10 GB of disk")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "in.onnx")
        for shape in (stacked_blocks, one_chain, one_sum):
            for nodes in arguments.nodes:
                net = Builder()
                save(net, shape(net, nodes), CHANNELS, path)
                rows.append(row(f"{shape.__name__.replace('_', ' ')}, {nodes:,} nodes", path))
        if arguments.large:
            net = StreamingBuilder(path.with_name("weights.bin"))
            save(net, stacked_blocks(net, 9 * 60, 1024), 1024, path)
            rows.append(row(f"stacked blocks, {net.data.stat().st_size / 1e9:.2f} GB", path))
    show_table(("model", "unchecked s", "MB", "checked s", "MB"), rows)


if __name__ == "__main__":
    main()
