import threading

import msgspec
import pytest

from joulewire_protocol.reports import Energy
from joulewire_service.energy import Ledger, model, open_ledger, readings
from joulewire_service.messages.usage import CPU, Device, Stopwatch, Usage, Window
from tests.support.simulated_device import GPU, Job, Simulation

TPU = Device("tpu", "TPU v5")
ARM = (
    "processor\t: 0\nBogoMIPS\t: 243.75\nFeatures\t: fp asimd\nCPU implementer\t: {}\n"
    "CPU architecture: 8\nCPU variant\t: 0x3\nCPU part\t: {}\nCPU revision\t: 1\n"
)


@pytest.fixture
def modelled(tmp_path):
    def charge(usage, accelerator_watts=None):
        ledger = open_ledger(
            [usage.device], powercap_dir=tmp_path, cpu_watts=4, accelerator_watts=accelerator_watts
        )
        energy = ledger.finish(ledger.begin(), usage, 1000)
        return Energy.model_validate_json(msgspec.json.encode(energy))

    return charge


@pytest.fixture
def simulation(monkeypatch):
    simulation = Simulation(monkeypatch)
    simulation.advance(2)
    return simulation


def test_the_model_is_cpu_time_with_compilation_and_verification_apart(modelled):
    energy = modelled(Usage(CPU, Window(10, 11, 2), Window(0, 10, 10), Window(11, 12, 0.5)))
    assert (energy.low_joules, energy.joules, energy.high_joules) == (4, 8, 16)
    assert (energy.method, energy.compile_joules, energy.verify_joules) == ("modelled", 40, 2)
    assert energy.payload_estimate_nanojoules == 50
    assert energy.components[0].idle_joules is None


@pytest.mark.parametrize("window", [Window(5, 5.00002, 0), Window(5, 5, 0), Stopwatch().stop()])
def test_a_tiny_job_gets_a_labelled_nonzero_estimate(modelled, window):
    energy = modelled(Usage(CPU, window))
    assert energy.method == "modelled"
    assert energy.joules > 0


def test_a_tiny_job_on_a_meter_gets_a_labelled_nonzero_estimate(simulation):
    job = simulation.run(Job(2e-5, 100))
    part = job.component
    assert any("too short" in note for note in job.energy.notes)
    assert part.method == "attributed"
    assert part.joules == pytest.approx(50 * 2e-5, rel=0.1)


def test_a_device_with_neither_meter_nor_model_is_unavailable_not_zero(modelled):
    energy = modelled(Usage(TPU, Window(0, 2, 1)))
    assert (energy.method, energy.joules, energy.high_joules) == ("unavailable", None, None)
    assert [part.joules for part in energy.components] == [None, 4]
    assert "--accelerator-watts" in str(energy)


def test_the_operator_can_model_an_accelerator(modelled):
    energy = modelled(Usage(TPU, Window(0, 2, 1)), accelerator_watts=150)
    assert (energy.method, energy.joules) == ("modelled", 304)


@pytest.mark.parametrize(
    ("cpuinfo", "watts"),
    [
        ("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\n", 4.16),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 17\n", 2.28),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 33\n", 3.5),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 26\nmodel\t\t: 2\n", 8.96),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 26\nmodel\t\t: 68\n", 3.5),  # a Ryzen
        ("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 207\n", 4.48),
        *[(ARM.format("0x41", part), 1.69) for part in ("0xd0c", "0xd40", "0xd4f")],
        (ARM.format("0x41", "0xd08"), 3.5),  # a Raspberry Pi 4
        (ARM.format("0x61", "0xd0c"), 3.5),  # each maker numbers its own parts
        ("processor\t: 0\nCPU implementer\t: 0x41\n", 3.5),
        (None, 3.5),
    ],
)
def test_watts_follow_the_processor(tmp_path, cpuinfo, watts):
    if cpuinfo:
        (tmp_path / "cpuinfo").write_text(cpuinfo)
    assert model.cpu_model(None, tmp_path / "cpuinfo").watts == watts


def test_a_gpu_job_counts_card_and_host_and_is_labelled_by_the_larger(simulation):
    energy = Energy.model_validate_json(msgspec.json.encode(simulation.run(Job(5, 200)).energy))
    card, host = energy.components
    assert (card.method, host.method, energy.method) == ("measured", "modelled", "measured")
    assert energy.joules == card.joules + host.joules
    assert energy.high_joules == card.high_joules + host.high_joules
    assert card.idle_joules == pytest.approx(5 * 50, rel=0.05)
    assert card.dynamic_joules == pytest.approx(5 * 150, rel=0.05)


def test_short_and_shared_jobs_are_not_called_measured(simulation):
    assert simulation.run(Job(0.9, 200)).component.method == "attributed"
    pair = [simulation.submit(Job(3, 200)) for _ in range(2)]
    simulation.advance(4)
    for job in pair:
        assert job.component.method == "attributed"
        assert job.component.joules == pytest.approx(300, rel=0.05)
        assert any("split" in note for note in job.energy.notes)


def test_a_cpu_job_is_not_charged_for_the_card(simulation):
    energy = simulation.run(Job(1, 0, device=CPU)).energy
    assert [part.source for part in energy.components] == ["cpu-model"]


def test_a_job_known_to_be_elsewhere_does_not_share_the_card(simulation):
    elsewhere = simulation.ledger.begin(CPU)
    job = simulation.run(Job(3, 200))
    simulation.ledger.abandon(elsewhere)
    assert job.component.method == "measured"


def test_a_job_that_may_have_shared_the_card_widens_the_bounds(simulation):
    simulation.submit(Job(5, 0, device=CPU))
    job = simulation.run(Job(3, 200))
    assert job.component.method == "attributed"
    assert job.is_within_bounds


def test_a_failed_job_is_charged_to_nobody_and_is_not_idle_power(simulation):
    scope = simulation.ledger.begin()
    simulation.occupy(Job(3, 300))
    simulation.ledger.abandon(scope)
    simulation.ledger.abandon(scope)
    simulation.advance(0.2)
    assert simulation.ledger.idle_watts(GPU)["nvml"] == pytest.approx(50, rel=0.1)
    job = simulation.run(Job(2, 100))
    assert job.component.method == "measured"
    assert job.component.joules == pytest.approx(job.true_joules, rel=0.05)


def test_the_hosts_meter_prices_compilation_and_verification_apart(simulation):
    models = model.cpu_model(1), model.accelerator_model(None)
    ledger = Ledger({CPU: simulation.account}, *models, clock=simulation.clock)
    scope = ledger.begin()
    compiling, running, verifying = (simulation.occupy(Job(3, w)).run for w in (100, 300, 150))
    energy = ledger.finish(scope, Usage(CPU, running, compiling, verifying), 0)
    figures = [energy.compile_joules, energy.joules, energy.verify_joules]
    assert figures == pytest.approx([300, 900, 450], rel=0.06)


def test_a_job_longer_than_the_history_is_measured_in_bounded_memory(simulation, monkeypatch):
    monkeypatch.setattr(readings, "MOST_READINGS", 64)
    simulation.advance(30)
    job = simulation.run(Job(120, 200))
    assert len(simulation.account.history.readings) <= 64
    assert job.component.method == "measured"
    assert job.component.joules == pytest.approx(job.true_joules * simulation.gain, rel=0.002)


def test_without_meters_no_thread_starts_and_each_source_says_why(tmp_path):
    threads = threading.active_count()
    ledger = open_ledger([CPU, TPU], powercap_dir=tmp_path, cpu_watts=2, accelerator_watts=None)
    assert threading.active_count() == threads
    sources = {entry.source: entry for entry in ledger.describe()}
    assert [source for source, entry in sources.items() if entry.live] == ["cpu-model"]
    assert "--powercap-dir" in sources["rapl"].detail
    assert "--accelerator-watts" in sources["accelerator-model"].detail
