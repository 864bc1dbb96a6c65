"""Models as they lie on disk: damaged, mistaken, or with their weights in other files."""

import numpy as np
import onnx
import pytest

from joulewire_protocol.errors import LimitError, PayloadError, StorageError
from joulewire_tracer.onnx import Model, read_model
from tests.support.onnx_models import from_text, imported_outputs

PLAIN = from_text("g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> { y = Add(x, w) }")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n"
WEIGHTS = np.float32([0, 5, 6]).tobytes()


def refer(tensor, **entries):
    tensor.ClearField("float_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def saved(folder, **entries):
    model = onnx.load_from_string(PLAIN)
    refer(model.graph.initializer[0], **entries)
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def added(path):
    return imported_outputs("reference", read_model(path), {"x": np.float32([1, 1])})["y"].tolist()


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"", "empty"),
        (POINTER, "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"<!DOCTYPE html>", "web page"),
        (b'\x10\0\0\0\0\0\0\0{"a": {}}', "safetensors"),
        (b"hello, world", "not an ONNX model"),
    ],
)
def test_other_files_are_named(data, named):
    with pytest.raises(PayloadError, match=named):
        Model(data)


def test_a_model_cut_anywhere_is_named_as_truncated():
    model = onnx.load_from_string(PLAIN)
    del model.opset_import[1:]
    data = memoryview(model.SerializeToString())
    assert Model(data).blockers == ()
    for length in range(1, len(data)):
        with pytest.raises(PayloadError, match="truncated"):
            Model(data[:length])


def test_weights_beside_the_model_are_folded_in(tmp_path):
    (tmp_path / "w.data").write_bytes(WEIGHTS)
    assert added(saved(tmp_path, location="w.data", offset=4, length=8)) == [6, 7]
    assert added(saved(tmp_path, location="w.data", offset=4)) == [6, 7]


def test_a_hub_cache_of_links_is_read(tmp_path):
    blob = saved(tmp_path / "blobs", location="w.data")
    blob.with_name("0a1b").write_bytes(WEIGHTS[4:])
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(blob)
    (tmp_path / "snapshot/w.data").symlink_to(blob.with_name("0a1b"))
    assert added(tmp_path / "snapshot/model.onnx") == [6, 7]


@pytest.mark.parametrize("location", ["../other", "{}/other", "link"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    (tmp_path / "other").write_bytes(WEIGHTS[4:])
    path = saved(tmp_path / "model", location=location.format(tmp_path))
    path.with_name("link").symlink_to(tmp_path / "other")
    with pytest.raises(PayloadError, match="outside the model's folder"):
        read_model(path)


@pytest.mark.parametrize(
    ("contents", "named"), [(None, "missing"), (b"1234", "need 8 bytes, have 4"), (POINTER, "LFS")]
)
def test_a_bad_weight_file_is_named(tmp_path, contents, named):
    if contents is not None:
        (tmp_path / "w.data").write_bytes(contents)
    with pytest.raises(PayloadError, match=f"'w.data'.*{named}"):
        read_model(saved(tmp_path, location="w.data", length=8))


def test_too_many_weights_are_refused_unread(tmp_path):
    with (tmp_path / "w.data").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(LimitError, match="2 GiB"):
        read_model(saved(tmp_path, location="w.data"))


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(StorageError, match=r"absent\.onnx"):
        read_model(tmp_path / "absent.onnx")


PLACES = {
    "initializer": lambda m: m.graph.initializer[0],
    "attribute": lambda m: m.graph.node[0].attribute[0].t,
    "subgraph": lambda m: m.graph.node[1].attribute[0].g.node[0].attribute[0].t,
    "unused function": lambda m: m.functions[0].node[0].attribute[0].t,
    "sparse": lambda m: m.graph.sparse_initializer.add().values,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_reference_to_a_file_is_a_blocker(tmp_path, place):
    (tmp_path / "w.data").write_bytes(WEIGHTS[:4])
    data = from_text("""g (bool c) => (float y) <float w = {1}> { k = Constant<value = float {2}>()
        y = If(c) <then_branch = t () => (float a) { a = Constant<value = float {3}>() },
                   else_branch = e () => (float b) { b = Add(w, k) }> }
        <domain: "local", opset_import: ["": 18]> F () => (v) {
            v = Constant<value = float {4}>() }""")
    assert Model(data).blockers == ()
    model = onnx.load_from_string(data)
    refer(PLACES[place](model), location=tmp_path / "w.data")
    (blocker,) = Model(model.SerializeToString()).blockers
    assert "another file" in blocker
