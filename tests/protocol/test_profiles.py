import json
import math

import pytest

from joulewire_protocol.profiles import Profile
from tests.support.profiles import profile, row


def test_a_profile_reads_as_a_table():
    shown = profile(row("tf32", 0.2, 3e-4), row("float64", 1.5, 0), row("float16", None, math.nan))
    assert str(shown).splitlines() == [
        "   executor  precision  method       time   energy  spread  GFLOP/J    error",
        "*  xla       tf32       measured     2 ms   200 mJ   ±2.0%      500  3.0e-04",
        "   xla       float64    measured     2 ms    1.5 J   ±2.0%     66.7        0",
        "   xla       float16    unavailable  2 ms  unknown       -        -      nan",
        "failed: reference tf32: no",
        "best: xla tf32 with an error within 0.001, 200 mJ per call (measured)",
        "idle power, included above: nvml 71.2 W",
        "note: a note",
    ]


def test_a_profile_without_rows_shows_its_failures():
    assert str(profile()).startswith("failed: reference tf32: no\nbest: none\n")


@pytest.mark.parametrize("error", [math.nan, math.inf, 0.0, 1e-7])
def test_any_error_survives_strict_json(error):
    sent = profile(row("native", 1.0, error))
    for text in sent.model_dump_json(), json.dumps(sent.model_dump(mode="json")):
        received = Profile.model_validate(json.loads(text, parse_constant=pytest.fail))
        assert repr(received.rows[0].error) == repr(error)
