import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulewire_protocol.comparison import Comparison, Divergence, Verification, compare, tiles
from joulewire_protocol.errors import RequestError, UnsupportedError
from joulewire_protocol.tensors import BFLOAT16
from tests.support.arrays import arrays

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.ones((3, 1)), np.ones(3)),
        (np.ones(3, np.float32), np.ones(3)),
        (np.array([2**53 + 1]), np.array([2**53])),
        (np.array([2**64 - 1], np.uint64), np.array([2**64 - 2], np.uint64)),
        (np.array([-(2**63)]), np.array([2**63 - 1])),
        (np.array([-128], np.int8), np.array([127], np.int8)),
        (np.array([True]), np.array([False])),
        (1.0, INF),
        (INF, -INF),
        (NAN, INF),
        (NAN, 0.0),
        (1.7e308, -1.7e308),
        (np.zeros(9), np.full(9, 1e-9)),
        (np.zeros(9, np.float32), np.full(9, 1e-9, np.float32)),
        (np.zeros(9, BFLOAT16), np.full(9, 1e-9, BFLOAT16)),
        (complex(NAN, 1), complex(NAN, 2)),
        (f32(1e10, 1, 2), f32(1e10, 1, 2.01)),
        (f32(-1e9, -1e9, -1e9, 1), f32(-1e9, -1e9, -1e9, 1.01)),
        (f32(INF, 1), f32(INF, 2)),
        (np.array([0.1]), f32(0.1).astype(float)),
        (np.array([255], np.uint8), [-1]),
        (np.array([1]), [1.5]),
        (f32(INF), [1e300]),
        ({"a": 1}, {"b": 1}),
        ({"a": np.ones(1)}, np.ones(1)),
        ((np.ones(1),), (np.ones(1), np.ones(1))),
        ((None, 1), (0, 1)),
        (("up", 1), ("down", 1)),
    ],
)
def test_these_differ_either_way_round(first, second):
    for found in (compare(first, second), compare(second, first)):
        assert not found.passed
        assert not found
        assert found.mismatches or found.problem or found.parts


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([NAN, INF, -INF, 0.0], [NAN, INF, -INF, -0.0]),
        (complex(NAN, INF), complex(NAN, INF)),
        (f32(1, 2, 3, 4, 1e-7), f32(1.000001, 2, 3, 4, 0)),
        (f32(1e-40), f32(0)),
        (f32(0.1, 2), [0.1, 2]),
        (np.array([3], np.uint8), [3]),
        (np.arange(3, dtype=">f4"), np.arange(3, dtype="<f4")),
        (np.array([2, 0], np.uint8).view(bool), np.array([True, False])),
        (np.ones((2, 0)), np.ones((2, 0))),
        ({"a": (np.ones(2), None, "x"), "b": 2}, {"b": 2, "a": [np.ones(2), None, "x"]}),
    ],
)
def test_these_agree_either_way_round(first, second):
    assert compare(first, second).passed
    assert compare(second, first)


@given(arrays())
def test_any_array_equals_its_copy(array):
    found = compare(array, array.astype(array.dtype.newbyteorder("="), order="C"), rtol=0)
    assert (found.passed, found.max_error, found.total) == (True, 0, array.size)


@given(st.lists(st.integers(1, 7), max_size=4), st.integers(0, 2**32), st.integers(1, 20))
def test_the_findings_are_numpys_whatever_the_tiles_and_layouts(shape, seed, tile_elements):
    random = np.random.default_rng(seed)
    expected = np.array(random.integers(-9, 9, shape) / 2, ">f8", order="F")
    actual = np.array(expected + random.choice([0, 0, 0.25, 1, 2], shape))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE_ELEMENTS", tile_elements)
        found = compare(actual, expected, rtol=0.25, atol=0.125)
    wrong = ~np.isclose(actual, expected, rtol=0.25, atol=0.125)
    errors = np.abs(actual - expected)
    assert (found.mismatches, found.total) == (wrong.sum(), actual.size)
    assert (found.max_error, found.mean_error) == pytest.approx((errors.max(), errors.mean()))
    first = [tuple(index) for index in np.argwhere(wrong)[:8]]
    assert [(each.index, each.actual, each.expected) for each in found.offenders] == [
        (index, actual[index], expected[index]) for index in first
    ]
    ranked = errors * wrong if first else errors
    assert found.worst_index == (np.unravel_index(ranked.argmax(), shape) if ranked.any() else None)


def test_one_tolerance_implies_the_other():
    actual, expected = [100.05, 3.0, 0.001], [100.0, 3.0, 0.0]
    relative = compare(actual, expected, rtol=1e-3)
    assert (relative.passed, relative.rtol, relative.atol) == (True, 1e-3, 4e-3)
    absolute = compare(actual, expected, atol=0.01)
    assert (absolute.mismatches, absolute.rtol, absolute.atol) == (1, 0, 0.01)
    assert not compare(f32(1e-40), f32(0), rtol=0)
    assert not compare([1], [2], rtol=10, atol=10)
    assert not compare(INF, 1e308, rtol=1e308, atol=1e308)


def test_mismatches_can_be_allowed():
    assert [compare([1, 2, 3], [0, 0, 3], max_mismatches=n).passed for n in (1, 2)] == [False, True]
    assert not compare([1], [[1]], max_mismatches=9)


@pytest.mark.parametrize("options", [{"rtol": -1}, {"atol": NAN}, {"max_mismatches": -1}])
def test_a_meaningless_tolerance_is_refused(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        compare(1.0, 1.0, **options)


@pytest.mark.parametrize("value", [[[1], [1, 2]], np.array(["a"]), np.ma.masked_equal([1], 1)])
def test_what_is_no_tensor_is_refused(value):
    with pytest.raises(UnsupportedError, match="actual"):
        compare(value, np.ones(1))


def test_findings_are_valid_json_and_come_back_exactly():
    parts = compare(
        (np.array([NAN, -INF]), np.array([2**64 - 1], np.uint64), complex(INF, 1), True),
        (np.array([1.0, INF]), np.array([0], np.uint64), 1j, False),
    ).parts
    sent = Verification(passed=False, outputs=parts, divergence=Divergence(index=3, op="add"))
    for text in (sent.model_dump_json(), json.dumps(sent.model_dump())):
        document = json.loads(text, parse_constant=pytest.fail)
        firsts = [output["offenders"][0]["actual"] for output in document["outputs"]]
        assert firsts == ["nan", 2**64 - 1, ["inf", 1.0], True]
        assert repr(Verification.model_validate(document | {"newer": 1})) == repr(sent)
        assert repr(Verification.model_validate_json(text)) == repr(sent)
    assert (
        "max_error"
        in Comparison.model_json_schema(mode="serialization")["$defs"]["Comparison"]["properties"]
    )


def test_the_text_says_what_differs_and_where():
    found = compare({"u": f32(1, 5, 3), "n": [1]}, {"u": f32(1, 2, 3), "n": [1]})
    assert str(found).splitlines() == [
        "['u']: 1 of 3 elements differ (rtol 1e-05, atol 2e-05); largest error 3, mean 1; "
        "worst at [1]",
        "  [1]: 5.0, expected 2.0",
        "['n']: 1 of 1 elements agree exactly",
    ]
    assert (found.mismatches, found.total, found.mean_error) == (1, 4, 0.75)


def test_memory_does_not_grow_with_the_arrays():
    actual = np.ones((1500, 1500), ">f8", order="F")
    expected = np.broadcast_to(np.arange(1500.0), actual.shape)
    tracemalloc.start()
    found = compare(actual, expected)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.mismatches == 1499 * 1500
    assert peak_bytes < actual.nbytes / 4
