"""What builds but runs on the CPU, and the limits on a whole model."""

import json

import pytest
from graphs import Net, fused, ops

import onnxrep


@pytest.fixture
def chip(tmp_path):
    def write(text):
        (tmp_path / "chip.toml").write_text(f"allow_unlisted = true\n{text}")
        return tmp_path / "chip.toml"

    return write


def test_a_fallback_is_reported_and_does_not_fail_the_run(cli, chip, tmp_path):
    n, target = Net(), chip('[fallbacks]\nErf = "it has no <table>"')
    source = n.model(n.conv(n.Erf(n.x)))
    status, out, err = cli("fuse", source, "out.onnx", "--target", target, "--json", "--html", "page.html")
    report = json.loads(out)
    assert (status, report["illegal"]) == (0, []) and (tmp_path / "out.onnx").exists()
    assert [(each["op"], each["reason"]) for each in report["fallbacks"]] == [("Erf", "it has no <table>")]
    assert "on the CPU: /erf0 (Erf)" in err
    assert "it has no &lt;table&gt;" in (tmp_path / "page.html").read_text()
    assert "1 of the nodes on the CPU" in cli("inspect", source, "--target", target).out


def test_a_fallback_is_lowered_only_where_all_of_the_result_leaves_the_cpu(chip):
    n = Net()
    source = n.model(n.Sqrt(n.Abs(n.x)))
    result, report = fused(source, target=chip("[fallbacks]\nSqrt = false"))
    assert (ops(result), report.fallbacks) == ({"Abs": 1, "Pow": 1}, [])
    result, report = fused(source, target=chip("[fallbacks]\nSqrt = false\nPow = false"))
    assert ops(result) == {"Abs": 1, "Sqrt": 1} and "Pow to replace it" in report.fallbacks[0].reason


def test_what_does_not_build_is_lowered_even_to_the_cpu(chip):
    n = Net()
    _, report = fused(n.model(n.Sqrt(n.Abs(n.x))), target=chip("[operators]\nSqrt = false\n[fallbacks]\nPow = false"))
    assert ([each.op for each in report.fallbacks], report.illegal) == (["Pow"], [])


def test_no_merge_moves_a_layer_to_the_cpu(chip):
    n = Net((1, 1, 30, 30))
    source = n.model(n.conv(n.conv(n.x, 1, 32, pads=[0] * 4), 32, 1, pads=[0] * 4))
    assert ops(fused(source)[0]) == {"Conv": 1}
    result, report = fused(source, target=chip("[fallbacks]\nConv = { max_kernel = 3 }"))
    assert ops(result) == {"Conv": 2} and "to the CPU" in report.unmerged[0].reason


def test_a_constraint_can_give_the_targets_reason(chip):
    n = Net()
    target = chip('[operators]\nConcat = { no_constants = "its compiler crashes" }')
    (found,) = onnxrep.inspect(n.model(n.Concat(n.x, n.normal(1, 4, 9, 10), axis=1)), target=target)
    assert found.illegal[0].reason == "one of its inputs is a constant: its compiler crashes"


def test_the_opset_and_dynamic_sizes_are_held_against_the_model(chip):
    n, target = Net(("n", 4, 6, 8), opset=17), chip("[limits]\nmax_opset = 16\nfixed_sizes = true")
    source = n.model(n.conv(n.x))
    assert [each.op for each in onnxrep.inspect(source, target=target)[0].illegal] == ["opset", "input"]
    (fixed,) = onnxrep.inspect(source, target=target, input_shapes={"x": (1, 4, 6, 8)})
    assert [each.op for each in fixed.illegal] == ["opset"]
