"""The pages, as Chromium shows them."""

import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net
from playwright.sync_api import sync_playwright

import onnxrep
from onnxrep.evaluation import ClassResult, Evaluation
from onnxrep.present.page import write_eval_page, write_fuse_page
from onnxrep.report import Block, Difference, Drift, Illegal, Operator

SAMPLE = Path(__file__).parents[1] / "samples/yolov5_repvgg"
MARKUP = "</title></svg><b class='x'>&amp; \"名\"</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.skip("needs chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens page.html, and at the end sees that it fetched nothing and drew no complaint."""
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    address = (tmp_path / "page.html").as_uri()

    def open_page():
        page.goto(address)
        return page

    yield open_page
    page.close()
    assert (set(requests), complaints) == ({address}, [])


def two_kinds(prefix=""):
    net = Net(prefix=prefix)
    x = net.Relu(net.repvgg(net.Relu(net.repvgg(net.x)), 4, 8, stride=2))
    return net.model(net.repvgg(x, 8, 8))


def rows(page):
    return [row.split("\t") for row in page.locator("tr:visible").all_inner_texts()]


def labels(drawing):
    return sorted(drawing.locator("text:not(.detail)").all_text_contents())


def test_the_fuse_page_draws_each_kind_of_block_once(cli, show):
    assert cli("fuse", two_kinds(), "out.onnx", "--html", "page.html").status == 0
    page = show()
    assert page.locator(".verdict.good").inner_text().startswith("Check passed")
    assert ["Conv", "6", "3"] in rows(page)
    assert page.locator("figure summary").all_inner_texts() == ["2 × merge-branches", "1 × merge-branches"]
    before, after = page.locator("figure").first.locator("svg").all()
    assert labels(before) == ["Add"] * 2 + ["BatchNorm"] * 3 + ["Conv 1x1", "Conv 3x3", "x", "y"]
    assert labels(after) == ["Conv 3x3", "x", "y"]
    assert not page.locator("li:visible").count()
    page.locator("figure summary").first.click()
    assert page.locator("li:visible").all_inner_texts() == ["add6", "add20"]


def test_boxes_hold_their_text_and_keep_apart_and_every_edge_is_joined(cli, show):
    net = Net()
    chain = net.norm(net.conv(net.conv(net.x, kernel=1, bias=False)))
    pool = net.AveragePool(net.x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    total = net.Sum(
        net.x, net.repvgg(net.x), chain, pool, net.conv(net.x, kernel=(1, 3)), net.conv(net.x, kernel=(3, 1))
    )
    cli("fuse", net.model(total), "--dry-run", "--html", "page.html")
    drawing = show().locator("svg").first
    frame = "e => { const b = e.getBBox(); return [b.x, b.y, b.x + b.width, b.y + b.height] }"
    boxes = np.array(drawing.locator("rect").evaluate_all(f"all => all.map({frame})"))
    texts = np.array(drawing.locator("text:not(.detail)").evaluate_all(f"all => all.map({frame})"))
    assert len(boxes) == len(net.nodes) + 2
    assert (texts[:, :2] >= boxes[:, :2]).all() and (texts[:, 2:] <= boxes[:, 2:]).all()
    assert all((a[2:] < b[:2]).any() or (b[2:] < a[:2]).any() for a, b in combinations(boxes, 2))
    ends = "e => [0, e.getTotalLength()].map(at => e.getPointAtLength(at)).map(p => [p.x, p.y])"
    edges = np.array(drawing.locator("path").evaluate_all(f"all => all.map({ends})"))
    middles = boxes[:, ::2].mean(axis=1)
    tops, bottoms = np.c_[middles, boxes[:, 1]], np.c_[middles, boxes[:, 3]]

    def meeting(points, others):
        return (np.abs(points[:, None] - others).max(axis=2) < 0.3).any(axis=1)

    assert meeting(edges[:, 0], np.r_[bottoms, edges[:, 1]]).all()
    reads = sum(not name.startswith("w") for node in net.nodes for name in node.input)
    assert meeting(edges[:, 1], tops).sum() == reads + 1


def test_a_rejected_result_is_shown_as_such(show, tmp_path):
    report = onnxrep.fuse(two_kinds()).report
    report.check.mismatch = Difference("add6", "merge-branches", "is off by 2")
    report.illegal = [Illegal("/resize", "Resize", "the chip has none")]
    report.drift = Drift(0.5, 0.1, 2, 3, "a plain swap", "noise")
    write_fuse_page(report, "m.onnx", tmp_path / "page.html")
    page = show()
    failed, drifted, illegal = page.locator(".verdict.bad").all_inner_texts()
    assert "'add6'" in failed and "2 of 3" in drifted and "cannot run 1 of the nodes" in illegal
    assert page.get_by_text("1 × the chip has none").is_visible() and not page.locator(".good").count()


def test_the_inspect_page_has_the_terminals_figures_and_fits_a_phone(cli, show):
    ran = cli("inspect", two_kinds("long/" * 40), onnxrep.fuse(two_kinds()).model, "--html", "page.html")
    page = show()
    printed = [line.split() for line in ran.out.splitlines()]
    assert len(rows(page)) == 11 and all(" ".join(row).split() in printed for row in rows(page))
    page.get_by_text("5 layers").click()
    assert [row[1] for row in rows(page)[12:]] == ["Conv", "Relu", "Conv", "Relu", "Conv"]
    page.set_viewport_size({"width": 360, "height": 640})
    page.locator("details").evaluate_all("all => all.forEach(e => e.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_names_from_a_model_stay_text(cli, show):
    onnx.save(two_kinds(MARKUP + "\x07"), "<i>&lt;.onnx")
    cli("inspect", "<i>&lt;.onnx", "--html", "page.html")
    page = show()
    assert page.title().startswith("<i>&lt;.onnx") and page.locator("h1").inner_text() == "<i>&lt;.onnx"
    assert page.locator("li").first.text_content() == MARKUP + "\\x07add6"
    assert page.locator("svg title").last.text_content().startswith(MARKUP)
    assert not page.locator("b, i").count()


def test_curves_are_drawn_where_their_figures_say(show, tmp_path):
    def result(name, **curves):
        classes = [ClassResult(key, 1, {"ap50": 0.25}, [0, 0.5, 1], curve) for key, curve in curves.items()]
        return Evaluation(name, "detection", 1, {"ap50": 0.5}, classes)

    first = result("first", cat=[1, 1, 0], **{MARKUP: [1, 0.5, 0]})
    write_eval_page([first, result("second", **{MARKUP: [0.5, 0, 0]})], tmp_path / "page.html")
    page = show()
    assert page.locator("figcaption").all_inner_texts() == ["Mean of all classes", "cat", MARKUP]
    within_grid = """e => { const b = e.parentNode.querySelector('.grid').getBBox();
        return [...e.points].map(p => [(p.x - b.x) / b.width, 1 - (p.y - b.y) / b.height]) }"""
    points = np.array(page.locator("polyline").evaluate_all(f"all => all.map({within_grid})"))
    assert (points[..., 0] == [0, 0.5, 1]).all()
    assert points[..., 1].tolist() == [[1, 0.75, 0], [0.5, 0, 0], [1, 1, 0], [1, 0.5, 0], [0.5, 0, 0]]
    colours = page.locator("polyline").evaluate_all("all => all.map(e => getComputedStyle(e).stroke)")
    assert colours[0] == colours[2] == colours[3] != colours[1] == colours[4]


def test_eval_writes_a_curve_for_each_class_in_the_scenes(cli, show):
    assert cli("eval", SAMPLE / "detector.onnx", "--data", SAMPLE / "scenes", "--html", "page.html").status == 0
    page = show()
    by_class = [row.split("\t") for row in page.locator("table").last.locator("tbody tr").all_inner_texts()]
    assert page.locator("figcaption").all_inner_texts()[1:] == [row[0] for row in by_class if row[1] != "0"]
    assert page.locator("polyline").count() > 5


def test_classification_has_tables_and_no_curves(show, tmp_path):
    metrics = {"top1": 0.5, "top5": 1.0}
    result = Evaluation("m", "classification", 2, metrics, [ClassResult("cat", 2, metrics)])
    write_eval_page([result], tmp_path / "page.html")
    page = show()
    assert ["top-1", "0.500"] in rows(page) and not page.locator("svg").count()


def test_a_page_never_replaces_a_models_data(cli):
    onnx.save(two_kinds(), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    weights = Path("m.data").read_bytes()
    ran = cli("inspect", "m.onnx", "--html", "m.data")
    assert ran.status == 2 and "would overwrite" in ran.err and Path("m.data").read_bytes() == weights


@pytest.mark.parametrize("command", [["inspect"], ["fuse", "--dry-run"], ["eval", "--data", "."]])
def test_a_page_replaces_no_file_but_a_page(cli, command):
    onnx.save(two_kinds(), "m.onnx")
    for content in (Path("m.onnx").read_bytes(), b"my notes", b"<!DOCTYPE html>\n<p>Written by onnxrep users"):
        Path("other").write_bytes(content)
        ran = cli(*command, "--html", "other", "m.onnx")
        assert ran.status == 2 and "not a page of onnxrep's" in ran.err and Path("other").read_bytes() == content


def test_a_page_replaces_an_empty_file_or_an_older_page(cli):
    onnx.save(two_kinds(), "m.onnx")
    Path("page").touch()
    for command in (["inspect"], ["fuse", "--dry-run"]):
        assert cli(*command, "m.onnx", "--html", "page").status == 0
        assert f"onnxrep {command[0]}</title>" in Path("page").read_text("utf-8")


def test_a_page_of_the_first_release_is_replaced(cli):
    Path("page").write_bytes(b"<!DOCTYPE html>\n<html><body><footer>Written by onnxrep 0.1.0</footer></body></html>\n")
    assert cli("inspect", two_kinds(), "--html", "page").status == 0 and b"<svg" in Path("page").read_bytes()


def test_the_pages_of_fuse_and_inspect_need_no_extra(tmp_path):
    onnx.save(two_kinds(), tmp_path / "m.onnx")
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["PIL", "cv2", "matplotlib", "faster_coco_eval", "yaml", "torch"]))
        from onnxrep.cli import invoke
        assert invoke("fuse m.onnx --dry-run --html a.html".split()) == 0
        assert invoke("inspect m.onnx --html b.html".split()) == 0
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert all("<svg" in (tmp_path / name).read_text("utf-8") for name in ("a.html", "b.html"))


def test_an_operator_with_two_outputs_feeds_both_readers(show, tmp_path):
    report = onnxrep.fuse(two_kinds()).report
    split = [Operator("Add", None, ["a", "b"], "y"), Operator("Split", None, ["x"], "a", ["b"])]
    report.blocks = [Block("a-pass", "y", split, [])]
    write_fuse_page(report, "m.onnx", tmp_path / "page.html")
    assert labels(show().locator("svg").first) == ["Add", "Split", "x", "y"]
