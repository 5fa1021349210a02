import numpy as np
import onnx
import pytest
from graphs import Net, assert_same, feed_for, fused, ops, run
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lowering_cases import LOWERED, REFUSED, SIDES, cut, focus, last, pool, resize

import onnxrep
from onnxrep.graph.window import slice_windows


@pytest.mark.parametrize("name", LOWERED)
def test_lowers_exactly_and_for_good(name):
    make, operators = LOWERED[name]
    source = make()
    result, report = onnxrep.fuse(source, target="nnie")
    onnx.checker.check_model(result, full_check=True)
    for side in (8, 10) if "focus" in name else (7, 10):
        assert_same(source, result, feed_for(source, side), 2e-3 if name == "fp16" else 1e-5)
    assert (ops(result), report.illegal) == (operators, [])
    for options in ({}, {"target": "nnie"}):
        again, second = onnxrep.fuse(result, verify=False, **options)
        assert not second.rewrites
        assert again.SerializeToString() == result.SerializeToString()


@pytest.mark.parametrize("name", REFUSED)
def test_says_why_a_node_stays_illegal(name):
    make, reason = REFUSED[name]
    with pytest.raises(onnxrep.IllegalNodes) as caught:
        onnxrep.fuse(make(), target="nnie")
    assert reason in "\n".join(map(str, caught.value.report.illegal))


def test_a_legal_model_is_left_alone():
    n = Net()
    source = n.model(n.Add(n.silu(n.conv(n.x)), pool(n, "MaxPool", 5, 1, [2] * 4)))
    result, report = fused(source, target="nnie")
    assert result.graph.node == source.graph.node
    assert any("1 SiLU" in note and "--relu" in note for note in report.notes)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("bounds", [(1e-7, 0.01), (-0.3, 6.0), (0.0, 6.0), (-5.0, -1e-6)])
def test_a_clip_rounds_nothing(bounds, dtype):
    n = Net((1, 2, 1, 200), dtype=dtype)
    source = n.model(n.Clip(n.x, *bounds))
    sizes = np.geomspace(float(np.finfo(dtype).tiny), float(np.finfo(dtype).max) / 2, 200)
    feed = {"x": np.stack([sizes, -sizes]).reshape(1, 2, 1, 200).astype(dtype)}
    assert_same(source, onnxrep.fuse(source, target="nnie")[0], feed, tolerance=0)


def test_softplus_keeps_its_tail():
    n = Net((1, 1, 1, 1000))
    x = np.linspace(-80, 80, 1000, dtype=np.float32).reshape(1, 1, 1, -1)
    result, _ = fused(n.model(n.Softplus(n.x)), target="nnie")
    np.testing.assert_allclose(run(result, {"x": x})[0], np.logaddexp(0, x.astype(np.float64)), rtol=1e-6)


def test_a_transpose_sinks_only_for_a_gain():
    n = Net()
    source = n.model(n.Sigmoid(last(n, n.x)), resize(n))
    result, report = fused(source, target="nnie")
    assert result.graph.node[:2] == source.graph.node[:2] and "move-channels-first" not in report.rewrites


def test_slices_that_leave_a_gap_are_not_read_once_for_each_sibling(monkeypatch):
    from onnxrep.passes.lower import slices_to_split

    reads = []
    monkeypatch.setattr(slices_to_split, "slice_windows", lambda *given: reads.append(1) or slice_windows(*given))
    n = Net((1, 64, 2, 2))
    result, _ = fused(n.model(n.Concat(*(n.Relu(cut(n, n.x, i, i + 2)) for i in range(1, 51)), axis=1)), target="nnie")
    assert ops(result)["Conv"] == 50 and 0 < len(reads) < 4 * 50


def test_focus_still_joins_the_convolution_after_it():
    n = Net((1, 4, 8, 8))
    result, _ = fused(n.model(n.conv(focus(n), 16)), target="nnie")
    assert ops(result) == {"Conv": 1}


def test_a_norm_folds_into_the_new_layer():
    n = Net()
    result, _ = fused(n.model(n.norm(resize(n, mode="linear"))), target="nnie")
    assert "BatchNormalization" not in ops(result)


def test_a_second_run_does_not_merge_a_crop_into_the_next_convolution():
    n = Net((1, 4, 8, 8))
    result, _ = fused(n.model(n.conv(pool(n, "MaxPool", 3, 2, [1] * 4), kernel=1)), target="nnie")
    assert ops(fused(result)[0]) == ops(result) == {"MaxPool": 1, "Conv": 2}


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
def test_nearest_is_one_layer_just_where_it_repeats_pixels(transform, rounding, scale):
    n = Net((1, 1, 5, 6))
    source = n.model(resize(n, scale, coordinate_transformation_mode=transform, nearest_mode=rounding))
    feed = feed_for(source)
    repeats = np.array_equal(run(source, feed)[0], feed["x"].repeat(scale, 2).repeat(scale, 3))
    result, _ = fused(source, target="nnie", allow_illegal=True, verify=False)
    assert ops(result) == ({"ConvTranspose": 1} if repeats else {"Transpose": 3, "Conv": 2})


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["MaxPool", "AveragePool"]), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_any_pool_that_rounds_down_lowers(data, op, kernel, stride, is_dynamic):
    pads = data.draw(st.lists(st.integers(0, kernel - 1), min_size=4, max_size=4))
    counts = {"count_include_pad": data.draw(st.integers(0, 1))} if op == "AveragePool" else {}
    assume(kernel > 1 or stride > 1)
    n = Net(SIDES if is_dynamic else (1, 4, 9, 10))
    _, report = fused(n.model(pool(n, op, kernel, stride, pads, **counts)), target="nnie", verify=False)
    assert report.illegal == []


def test_illegal_nodes_are_listed_and_nothing_is_written(cli, tmp_path):
    n = Net()
    source = n.model(n.Erf(n.Erf(n.conv(n.x))))
    status, _, err = cli("fuse", source, "out.onnx", "--target", "nnie")
    assert status == 3 and not (tmp_path / "out.onnx").exists()
    assert ["--outputs conv0 ends the graph" in line for line in err.splitlines() if "(Erf)" in line] == [True] * 2
    assert cli("fuse", source, "out.onnx", "--target", "nnie", "--outputs", "conv0").status == 0
    assert cli("fuse", source, "all.onnx", "--target", "nnie", "--allow-illegal").status == 0
    assert ops(onnx.load(tmp_path / "all.onnx"))["Erf"] == 2


def test_a_skipped_lowering_is_named():
    n = Net()
    _, report = fused(n.model(resize(n)), target="nnie", allow_illegal=True, skip=["lower-resize"])
    assert "leaves out lower-resize" in report.illegal[0].reason


def test_a_lowering_runs_alone_on_a_graph():
    import onnx_graphsurgeon as gs
    from onnxrep.passes.lower.lower_resize import lower_resize

    n = Net()
    graph = gs.import_onnx(n.model(resize(n)))
    lower_resize(graph)
    assert [node.op for node in graph.nodes] == ["ConvTranspose"]


def hints(source):
    report = onnxrep.fuse(source, target="nnie", allow_illegal=True, verify=False).report
    return {entry.op: entry.hint for entry in report.illegal}


def test_input_shape_is_named_where_it_is_the_cure():
    n = Net(SIDES)
    source = n.model(n.Resize(n.conv(n.x), "", np.float32([1, 1, 2, 2]), mode="linear"))
    assert hints(source)["Resize"].startswith("--input-shape")
    assert not onnxrep.fuse(source, target="nnie", input_shapes={"x": (1, 4, 6, 8)}).report.illegal


def test_input_shape_is_not_named_where_it_changes_nothing():
    n = Net(("n", 4, 6, 8))
    found = hints(n.model(n.conv(n.Relu(n.Magic(n.conv(n.x), domain="vendor")))))
    assert "Relu" in found and not any("--input-shape" in hint for hint in found.values())
