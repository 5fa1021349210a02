"""Damaged input, external data, and writes that are cut short."""

import errno
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Net, assert_same, ops

import onnxrep
from onnxrep.graph import Snapshot, load, snapshot
from onnxrep.graph.write import write_model


def block(channels=4):
    net = Net((1, channels, 5, 5))
    return net.model(net.Relu(net.repvgg(net.x, channels, channels)))


def assert_refused(ran, cause):
    assert ran.status == 2 and cause in ran.err and ran.err.count("\n") == 1
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (block().SerializeToString()[:700], "truncated"),
        (b"just some text", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "PyTorch checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_not_a_model(cli, content, cause):
    if content is not None:
        Path("in.onnx").write_bytes(content)
    assert_refused(cli("fuse", "in.onnx", "out.onnx"), cause)


def test_an_unwritable_output(cli):
    assert_refused(cli("fuse", block(), "missing/out.onnx"), "no folder")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph: graph.node[0].input.__setitem__(0, graph.output[0].name), "cycle"),
        (lambda graph: graph.node[0].input.__setitem__(0, "ghost"), "nothing produces it"),
        (lambda graph: graph.initializer.append(graph.initializer[0]), "defined twice"),
        (lambda graph: graph.initializer[0].dims.__setitem__(0, 2**40), "declares the shape"),
    ],
)
def test_a_damaged_graph(cli, damage, cause):
    model = block()
    damage(model.graph)
    assert_refused(cli("fuse", model, "out.onnx"), cause)


def test_a_constant_of_terabytes_is_never_computed(cli):
    net = Net()
    huge = net.ReduceSum(net.ConstantOfShape(np.array([2**20, 2**20])))
    assert_refused(cli("fuse", net.model(net.Max(net.x, huge)), "out.onnx"), "would take 4,096.0 GB")
    assert cli("fuse", "model1.onnx", "out.onnx", "--no-verify").status == 0


def test_flipped_bits_give_a_result_or_one_line(cli):
    whole, rng, statuses = block().SerializeToString(), np.random.default_rng(0), set()
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] ^= 1 << rng.integers(8)
        Path("in.onnx").write_bytes(damaged)
        status, _, err = cli("fuse", "in.onnx", "out.onnx", "-q")
        assert status == 0 or err.count("error: ") == 1
        statuses.add(status)
    assert {0, 2} <= statuses <= {0, 1, 2}


def save_with_data(model, path, location):
    onnx.save(
        onnx.ModelProto.FromString(model.SerializeToString()), path, save_as_external_data=True, location=location
    )


def test_external_data_is_read_and_left_alone(cli):
    save_with_data(block(32), "in.onnx", "weights.bin")
    weights = Path("weights.bin").read_bytes()
    assert cli("fuse", "in.onnx", "weights.bin").status == 2
    assert cli("fuse", "in.onnx", "out.onnx").status == 0
    assert Path("weights.bin").read_bytes() == weights
    assert_same(block(32), onnx.load("out.onnx"))


@pytest.mark.parametrize(("location", "cause"), [("gone.bin", "missing"), ("../weights.bin", "outside")])
def test_external_data_that_is_not_beside_the_model(cli, location, cause):
    save_with_data(block(32), "in.onnx", "weights.bin")
    model = onnx.load("in.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    Path("inner").mkdir()
    Path("inner/in.onnx").write_bytes(model.SerializeToString())
    assert_refused(cli("fuse", "inner/in.onnx", "out.onnx"), cause)


def test_fusing_in_place_leaves_the_data_that_a_backup_needs(cli):
    save_with_data(block(32), "model.onnx", "model.onnx.data")
    Path("backup.onnx").write_bytes(Path("model.onnx").read_bytes())
    onnxrep.fuse_file("model.onnx", "model.onnx")
    assert_same(onnx.load("backup.onnx"), onnx.load("model.onnx"))


def test_a_result_past_the_limit_never_overwrites_data_that_the_input_needs(tmp_path):
    save_with_data(block(32), tmp_path / "in.onnx", "out.onnx.data")
    model = load(tmp_path / "in.onnx")
    write_model(snapshot(load(onnxrep.fuse(tmp_path / "in.onnx").model)), tmp_path / "out.onnx", model.data_files, 100)
    assert (tmp_path / "out.onnx.1.data").exists()
    for name in ("in.onnx", "out.onnx"):
        assert_same(block(32), onnx.load(tmp_path / name))


def test_a_large_file_streams_to_the_same_bytes(tmp_path):
    source = block(400)
    onnx.save(source, tmp_path / "in.onnx")
    onnxrep.fuse_file(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == onnxrep.fuse(source, verify=False).model


@pytest.mark.parametrize(("error", "status"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt, 130)])
def test_a_write_that_is_cut_short_leaves_the_old_output(cli, monkeypatch, error, status):
    def fail(self, stream):
        stream.write(b"half")
        raise error

    onnx.save(old := block(2), "out.onnx")
    monkeypatch.setattr(Snapshot, "write", fail)
    assert cli("fuse", block(), "out.onnx", "--no-verify").status == status
    assert onnx.load("out.onnx") == old
    assert {path.name for path in Path().iterdir()} == {"model1.onnx", "out.onnx"}


@pytest.mark.parametrize("shape", ["deep", "wide"])
def test_thousands_of_nodes_need_no_recursion(shape):
    net = Net((1, 2, 3, 3))
    y = net.conv(net.x, 2, 2)
    for _ in range(2000):
        y = net.Add(y, 0.001 if shape == "deep" else net.Mul(net.x, 0.001))
    assert ops(onnxrep.fuse(net.model(y)).model) == {"Conv": 1}


def test_text_that_is_not_utf_8_is_kept(tmp_path):
    model = block()
    model.doc_string = model.graph.doc_string = "????"
    legacy = "模型".encode("gbk")
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString().replace(b"????", legacy))
    onnxrep.fuse_file(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes().count(legacy) == 2


@pytest.mark.parametrize("entry", ['{"version": 1, "kept": 3}', "[" * 100_000, "1"], ids=["field", "deep", "number"])
def test_damaged_metadata(cli, entry):
    model = block()
    model.metadata_props.add(key="onnxrep", value=entry)
    assert_refused(cli("fuse", model, "out.onnx"), "metadata entry is damaged")


@pytest.mark.parametrize("source", ["other.onnx", "m.onnx"])
def test_writing_over_a_model_leaves_the_data_that_its_copy_needs(cli, source):
    onnx.save(block(), "other.onnx")
    save_with_data(block(32), "m.onnx", "m.onnx.data")
    Path("backup.onnx").write_bytes(Path("m.onnx").read_bytes())
    write_model(snapshot(load(block(16))), Path("m.onnx"), limit=100)
    Path("second.onnx").write_bytes(Path("m.onnx").read_bytes())
    assert cli("fuse", source, "m.onnx").status == 0
    assert_same(block(32), onnx.load("backup.onnx"))
    assert_same(block(16), onnx.load("second.onnx"))


@pytest.mark.parametrize(
    "content",
    [b"PK\x03\x04", b"notes", onnx.numpy_helper.from_array(np.ones(3)).SerializeToString(), b"\x08\x07"],
    ids=["checkpoint", "text", "tensor", "protobuf"],
)
@pytest.mark.parametrize("name", ["best.pt", "best.onnx"])
def test_a_model_replaces_no_other_kind_of_file(cli, content, name):
    Path(name).write_bytes(content)
    assert_refused(cli("fuse", block(), name), "not a whole ONNX model")
    assert Path(name).read_bytes() == content


def test_a_model_does_not_replace_the_input_data(cli):
    np.savez("data.npz", x=np.ones((1, 4, 5, 5)))
    assert_refused(cli("fuse", block(), "data.npz", "--input-data", "data.npz"), "would overwrite")
    assert np.load("data.npz")["x"].all()


@pytest.mark.parametrize("content", [b"", block(2).SerializeToString()], ids=["empty", "model"])
def test_a_model_replaces_a_model_or_an_empty_file(cli, content):
    Path("out.bin").write_bytes(content)
    assert cli("fuse", block(), "out.bin").status == 0
    assert_same(block(), onnx.load("out.bin"))


def test_an_output_that_names_no_file(cli):
    os.symlink("loop", "loop")
    assert_refused(cli("fuse", block(), "loop"), "symbolic links")
    assert_refused(cli("fuse", block(), "newdir/"), "names a folder")
    assert_refused(cli("fuse", block(), "out.onnx", "--html", "newdir/"), "names a folder")
    assert not Path("newdir").exists()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="lists the open files in /proc")
def test_the_input_is_closed_before_it_is_replaced_as_windows_demands(cli, monkeypatch):
    def is_open(path):
        return os.path.realpath(path) in {os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()}

    def replace(source, target, real=Path.replace):
        if is_open(source) or is_open(target):
            raise PermissionError(errno.EACCES, "The file is in use")
        return real(source, target)

    net = Net((1, 400, 5, 5))  # large enough to be read lazily, with one weight that is copied from file to file
    onnx.save(source := net.model(net.conv(net.Relu(net.repvgg(net.x, 400, 400)), 400, 400)), "m.onnx")
    monkeypatch.setattr(Path, "replace", replace)
    onnxrep.fuse("m.onnx", verify=False)
    assert not is_open("m.onnx")
    assert cli("fuse", "m.onnx", "m.onnx").status == 0
    assert_same(source, onnx.load("m.onnx"))
