import pytest

from joulewire_protocol.units import format_bytes, format_flops, format_joules, format_seconds


@pytest.mark.parametrize(
    ("function", "value", "text"),
    [
        (format_seconds, 0, "0 s"),
        (format_seconds, 0.0000421, "42.1 µs"),
        (format_seconds, 0.9996, "1 s"),
        (format_seconds, 3600.4, "3600 s"),
        (format_joules, None, "unknown"),
        (format_joules, 5e-11, "0.05 nJ"),
        (format_joules, 0.001, "1 mJ"),
        (format_joules, 12345, "12.3 kJ"),
        (format_joules, float("inf"), "inf J"),
        (format_bytes, 1023, "1023 B"),
        (format_bytes, 64 << 20, "64 MiB"),
        (format_bytes, 1536, "1.5 KiB"),
        (format_flops, 2 * 4096**3, "137 GFLOP"),
    ],
)
def test_quantities_read_well(function, value, text):
    assert function(value) == text
