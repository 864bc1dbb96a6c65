"""NVML and its faults, on a fake NVML."""

import sys
import time

import pynvml
import pytest

from joulewire_service.energy import open_ledger
from joulewire_service.energy.meter import MeterError
from joulewire_service.energy.nvml import NvmlMeter
from joulewire_service.messages.usage import Device, Stopwatch, Usage
from tests.support.simulated_device import Card, Job, Simulation, install_cards


def publish_power(simulation, factor=1.0, counter=True):
    """Report power as newer cards do: the mean of the last second."""
    totals, publish_counter = [simulation.true_joules - simulation.watts] * 10, simulation.publish
    totals = [total + step * simulation.watts / 10 for step, total in enumerate(totals)]

    def publish():
        simulation.card.milliwatts = int((simulation.true_joules - totals.pop(0)) * factor * 1e3)
        totals.append(simulation.true_joules)
        if counter:
            publish_counter()

    simulation.publish = publish


@pytest.mark.parametrize(("uuid", "tenants"), [("GPU-5", 1), ("MIG-b", 7), ("GPU-6", 7)])
def test_of_eight_cards_only_ours_is_metered(monkeypatch, uuid, tenants):
    cards = {f"GPU-{index}": Card() for index in range(8)}
    cards["GPU-6"].mig_uuids = ("MIG-a", "MIG-b")
    install_cards(monkeypatch, cards)
    meter = NvmlMeter(uuid)
    for index, card in enumerate(cards.values()):
        card.millijoules += 1000 * index
    assert meter.read() == (5 if tenants == 1 else 6)
    assert meter.tenants == tenants


def test_a_card_without_a_uuid_is_metered_only_if_it_is_alone(monkeypatch):
    cards = {"GPU-0": Card()}
    install_cards(monkeypatch, cards)
    assert NvmlMeter(None).board_uuid == "GPU-0"
    cards["GPU-1"] = Card()
    with pytest.raises(MeterError, match="lists 2 cards"):
        NvmlMeter(None)


def test_a_mig_instance_is_marked_as_shared(monkeypatch):
    simulation = Simulation(monkeypatch, card=Card(mig_uuids=("MIG-a",)))
    simulation.advance(1)
    job = simulation.run(Job(3, 300))
    assert job.component.method == "attributed"
    assert job.component.low_joules < job.true_joules / 7
    assert any("MIG" in note for note in job.energy.notes)


def test_mig_instances_of_one_board_share_one_account(monkeypatch, tmp_path):
    install_cards(monkeypatch, {"GPU-0": Card(mig_uuids=("MIG-a", "MIG-b"))})
    devices = [Device("gpu", "slice", uuid) for uuid in ("MIG-a", "MIG-b")]
    ledger = open_ledger(devices, powercap_dir=tmp_path, cpu_watts=1, accelerator_watts=None)
    assert len(ledger.begin()) == 1
    ledger.close()


def test_a_card_without_a_counter_has_its_power_integrated(monkeypatch):
    simulation = Simulation(monkeypatch, card=Card(millijoules=None, milliwatts=50_000))
    publish_power(simulation, counter=False)
    simulation.advance(3)
    job = simulation.run(Job(10, 200))
    assert job.component.joules == pytest.approx(job.true_joules, rel=0.06)
    assert job.is_within_bounds
    assert any("integrated" in note for note in job.energy.notes)


def test_a_card_whose_counter_stands_still_has_its_power_integrated(monkeypatch):
    simulation = Simulation(monkeypatch, power_seconds=1)
    simulation.publish = lambda: None
    simulation.advance(8)
    job = simulation.run(Job(10, 200))
    assert job.is_within_bounds
    assert job.component.high_joules < 1.3 * job.true_joules
    assert any("stands still" in note for note in job.energy.notes)


def test_a_counter_that_disagrees_with_power_widens_the_bounds(monkeypatch):
    simulation = Simulation(monkeypatch)
    simulation.gain = 187 / 327
    publish_power(simulation)
    simulation.advance(10)
    job = simulation.run(Job(10, 200))
    assert job.component.joules < 0.6 * job.true_joules
    assert job.is_within_bounds
    assert any("disagreed" in note for note in job.energy.notes)


def test_power_that_merely_trails_the_counter_is_no_disagreement(monkeypatch):
    simulation = Simulation(monkeypatch)
    publish_power(simulation)
    for _ in range(12):
        simulation.advance(simulation.random.uniform(1, 5))
        job = simulation.run(Job(simulation.random.uniform(0.5, 3), 390))
        assert not any("disagreed" in note for note in job.energy.notes)


@pytest.mark.parametrize(("jump_joules", "reason"), [(30_000, "kW"), (-100, "went down")])
def test_an_impossible_step_is_dropped(monkeypatch, jump_joules, reason):
    simulation = Simulation(monkeypatch)
    simulation.advance(2)
    job = simulation.submit(Job(4, 200))
    simulation.advance(2)
    simulation.true_joules += jump_joules
    simulation.advance(3)
    assert job.component.joules == pytest.approx(job.true_joules, rel=0.08)
    assert job.is_within_bounds
    assert any(reason in note for note in job.energy.notes)


@pytest.mark.parametrize(("watts", "method"), [(None, "unavailable"), (250, "modelled")])
def test_a_card_that_is_lost_degrades_the_report(monkeypatch, watts, method):
    simulation = Simulation(monkeypatch, accelerator_watts=watts)
    simulation.advance(1)
    simulation.publish = lambda: None
    simulation.card.millijoules = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    energy = simulation.run(Job(3, 200)).energy
    assert energy.method == method
    assert any("GPU is lost" in note for note in energy.notes)
    meter = simulation.ledger.describe()[2]
    assert (meter.source, meter.live) == ("nvml", False)


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("driver", "NVIDIA_DRIVER_CAPABILITIES"),
        ("package", "joulewire[server]"),
        ("sensors", "neither energy nor power"),
        ("uuid", "Not Found"),
    ],
)
def test_a_meter_that_cannot_open_says_why(monkeypatch, tmp_path, fault, advice):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    install_cards(monkeypatch, {} if fault == "uuid" else {"GPU-0": Card(millijoules=None)})
    if fault == "driver":
        monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    if fault == "package":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    card = Device("gpu", "card", "GPU-0")
    ledger = open_ledger([card], powercap_dir=tmp_path, cpu_watts=1, accelerator_watts=None)
    [entry] = [entry for entry in ledger.describe() if entry.source == "nvml"]
    assert not entry.live
    assert advice in entry.detail


def test_a_driver_that_crashes_the_sampler_fails_no_job(monkeypatch, tmp_path, caplog):
    def crash(meter):
        raise RuntimeError("unforeseen")

    install_cards(monkeypatch, {"GPU-0": Card()})
    monkeypatch.setattr(NvmlMeter, "read", crash)
    card = Device("gpu", "card", "GPU-0")
    ledger = open_ledger([card], powercap_dir=tmp_path, cpu_watts=1, accelerator_watts=100)
    while "out of service" not in caplog.text:
        time.sleep(0.01)
    energy = ledger.finish(ledger.begin(), Usage(card, Stopwatch().stop()), 0)
    assert energy.method == "modelled"
    assert any("unforeseen" in note for note in energy.notes)
    ledger.close()
