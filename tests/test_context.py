"""Rules see the target, and the driver holds them to it."""

import json

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from graphs import OLD_RUNTIME, Net, fused, ops
from onnxrep.passes import lower_resize, lowerings

import onnxrep


@pytest.fixture
def chip(tmp_path):
    def write(constraints):
        (path := tmp_path / "chip.toml").write_text(f"allow_unlisted = true\n[operators]\nConv = {{ {constraints} }}")
        return path

    return write


def two_convolutions(pads):
    net = Net((1, 4, 16, 16))
    return net.model(net.conv(net.norm(net.conv(net.x, cout=16, pads=pads), 16), cin=16, pads=[0] * 4))


def test_a_merge_makes_no_kernel_that_the_target_forbids(chip):
    source = two_convolutions([0] * 4)
    assert ops(fused(source)[0]) == {"Conv": 1}
    result, report = fused(source, target=chip("max_kernel = 3"))
    assert ops(result) == {"Conv": 2} and "its kernel is 5" in report.unmerged[0].reason


def test_a_merge_may_leave_what_a_lowering_mends_but_not_what_that_would_break(chip):
    source = two_convolutions([0, 0, 1, 1])  # merged and padded evenly, the kernel is 6 wide
    assert ops(fused(source, target=chip("symmetric_pads = true, max_kernel = 6"))[0]) == {"Conv": 1}
    assert ops(fused(source, target=chip("symmetric_pads = true, max_kernel = 5"))[0]) == {"Conv": 2}


def test_a_norm_still_folds_into_a_kernel_that_was_illegal(chip):
    net = Net()
    source = net.model(net.norm(net.conv(net.x, kernel=5)))
    result, report = fused(source, target=chip("max_kernel = 3"), allow_illegal=True)
    assert ops(result) == {"Conv": 1} and len(report.illegal) == 1


def test_an_own_rule_reads_the_target_and_is_held_to_it():
    seen = set()

    @onnxrep.rule("Relu")
    def as_erf(node, new):
        seen.add(new.context.target.name)
        return new.op("Erf", node.inputs[0])

    net = Net()
    result, report = fused(net.model(net.Relu(net.x)), passes=[as_erf], target="nnie")
    assert seen == {"nnie"} and ops(result) == {"Relu": 1} and "could not run the Erf" in report.unmerged[0].reason


def test_a_lowering_alone_lowers_for_nnie():
    net = Net()
    graph = gs.import_onnx(net.model(net.Resize(net.x, "", np.float32([1, 1, 2, 2]))))
    lower_resize(graph)
    assert [node.op for node in graph.nodes] == ["ConvTranspose"]


def test_lowerings_are_ordered_by_what_they_declare():
    place = {each.name: index for index, each in enumerate(lowerings())}
    assert place["lower-products"] < place["move-channels-first"] < place["lower-transpose"]
    assert place["pad-inside-pools"] < place["slices-to-split"] < place["lower-to-conv"]


@pytest.mark.skipif(OLD_RUNTIME, reason="it has no Swish")
def test_a_lowered_swish_is_still_swapped():
    net = Net(opset=24)
    lowered, _ = fused(net.model(net.conv(net.Swish(net.conv(net.x)))), target="nnie")
    assert set(json.loads(lowered.metadata_props[0].value)["kept"].values()) == {"lowered"}
    result, report = onnxrep.fuse(lowered, relu=True, max_drift=np.inf)
    assert ops(result) == {"Conv": 2, "Relu": 1} and not any("--max-drift" in note for note in report.notes)
