import numpy as np
import pytest

from joulewire_protocol import decode, encode
from joulewire_protocol.codecs.bundle import compose
from joulewire_protocol.codecs.json import parse_dtype
from joulewire_protocol.codecs.layout import Layout, strided_view
from joulewire_protocol.errors import JoulewireError, PayloadError
from joulewire_protocol.tensors import TensorType
from tests.support.arrays import assert_identical
from tests.support.vectors import cases, payload, values

WORDS = {
    "truncated": r"truncated .* need \d+ bytes, have \d+",
    "trailing_bytes": "trailing bytes",
    "length_mismatch": "disagrees with shape",
    "bad_magic": "magic",
    "bad_version": "version 2",
    "bad_dtype": "dtype tag 3",
    "view_out_of_bounds": "outside its storage",
    "stride_rank_mismatch": "2 axes but 1 strides",
    "no_slots": "at least one",
    "layout_shape_mismatch": "layout's shape",
    "size_overflow": "too large",
}


@pytest.mark.parametrize("case", cases("ref", "accept"))
def test_ref_accepts(case):
    data = payload("ref", case)
    arrays = decode(data, "ref")
    for array, tensor in zip(arrays, case["tensors"], strict=True):
        assert_identical(array, values(tensor["values"]).reshape(tensor["shape"]))
    assert encode(arrays, "ref") == data


@pytest.mark.parametrize("case", cases("ckhd", "accept"))
def test_ckhd_accepts(case):
    data = payload("ckhd", case)
    (array,) = decode(data, "ckhd")
    assert_identical(array, values(case["values"], case["dtype"]).reshape(case["shape"]))
    assert (encode([array], "ckhd") == data) == case["canonical"]


@pytest.mark.parametrize(
    ("codec", "case"),
    [
        pytest.param(codec, *case.values, id=f"{codec}-{case.id}")
        for codec in ("ref", "ckhd")
        for case in cases(codec, "reject")
    ],
)
def test_rejects(codec, case):
    with pytest.raises(PayloadError, match=WORDS[case["reason"]]) as caught:
        decode(payload(codec, case), codec)
    if "have" in case["original"]:
        assert f"have {case['original']['have']}" in str(caught.value)


def composed(case):
    tensors = [
        (
            TensorType(parse_dtype(slot["dtype"], "slot"), tuple(slot["shape"])),
            Layout.row_major(tuple(slot.get("layout_shape", slot["shape"]))),
        )
        for slot in case["slots"]
    ]
    return compose(tensors, alignment=1)


@pytest.mark.parametrize("case", cases("bundle", "accept"))
def test_bundle_composes(case):
    slots = composed(case)
    assert [slot.offset for slot in slots] == case["byte_offsets"]
    assert [slot.layout.count for slot in slots] == case["len_elements"]
    assert [slot.nbytes for slot in slots] == case["len_bytes"]
    assert slots[-1].end == case["total_bytes"]


@pytest.mark.parametrize("case", cases("bundle", "reject"))
def test_bundle_refuses(case):
    with pytest.raises(JoulewireError, match=WORDS[case["reason"]]):
        composed(case)


@pytest.mark.parametrize(
    "case", [case for case in cases("dot_general", "reject") if case.values[0]["reason"] in WORDS]
)
def test_dot_general_operands_that_leave_their_storage(case):
    def view(side):
        layout = Layout(side["shape"], side["strides"], side["offset"], len(side["storage"]))
        return strided_view(np.array(side["storage"]), layout, "operand")

    with pytest.raises(PayloadError, match=WORDS[case["reason"]]):
        [view(case["lhs"]), view(case["rhs"])]
