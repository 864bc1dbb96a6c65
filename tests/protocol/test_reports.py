from joulewire_protocol.reports import Report

HOST = {
    "source": "cpu-model",
    "method": "modelled",
    "joules": 0.004,
    "low_joules": 0.002,
    "high_joules": 0.008,
}


def report(energy=(), **changes):
    timing = {"queue": 0, "compile": 0.25, "run": 0.002, "transfer": 0.0001, "total": 0.253}
    return Report.model_validate(
        {
            "id": "1",
            "program": "matmul",
            "executor": "xla",
            "fallback": None,
            "device": "cpu",
            "node": "box",
            "attempts": 1,
            "precision": "native",
            "timing": {f"{name}_seconds": seconds for name, seconds in timing.items()},
            "work": {"flops": 2_000_000, "memory_bytes": 3 << 20, "payload_bytes": 2048},
            "energy": HOST
            | {"compile_joules": 1, "verify_joules": 0, "payload_estimate_nanojoules": 102.4}
            | {"components": [HOST], "notes": ["a note"]}
            | dict(energy),
            "verification": None,
        }
        | changes
    )


def test_a_report_is_a_few_lines_with_the_method_beside_the_figure():
    assert str(report()).splitlines() == [
        "ran       xla on cpu (box), native precision",
        "time      253 ms (run 2 ms, compile 250 ms, transfer 100 µs)",
        "work      2 MFLOP, 3 MiB through memory, 2 KiB of payload",
        "energy    4 mJ modelled (between 2 mJ and 8 mJ)",
        "          not included: compilation 1 J",
        "          a note",
        "payload   102 nJ at a fixed 0.05 nJ per byte; not the energy used",
    ]


def test_each_component_shows_its_own_method():
    card = {"source": "nvml", "method": "measured", "joules": 600, "low_joules": 550}
    card |= {"high_joules": 650, "idle_joules": 100, "dynamic_joules": 500}
    text = str(report(card | {"components": [card, HOST]}))
    assert "nvml: 600 J measured (between 550 J and 650 J), 100 J idle + 500 J dynamic" in text
    assert "cpu-model: 4 mJ modelled" in text


def test_unknown_energy_is_not_shown_as_a_number():
    unknown = dict.fromkeys(["joules", "low_joules", "high_joules"]) | {"method": "unavailable"}
    assert "\nenergy    unavailable\n" in str(report(unknown))


def test_a_fallback_a_retry_and_a_failed_verification_are_shown():
    shown = report(fallback="too slow to compile", attempts=2, verification={"passed": False})
    assert "attempt 2\nfallback  too slow to compile\n" in str(shown)
    assert f"verify    {str(shown.verification).splitlines()[0]}" in str(shown)
