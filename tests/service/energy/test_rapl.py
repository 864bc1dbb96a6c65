"""RAPL and its faults, on a fake powercap tree."""

import contextlib
import itertools
import threading
import time
from pathlib import Path

import pytest

from joulewire_service.energy import Ledger, model, open_ledger
from joulewire_service.energy.attribution import Account
from joulewire_service.energy.meter import MeterError
from joulewire_service.energy.rapl import RaplMeter
from joulewire_service.energy.sampler import Sampler
from joulewire_service.messages.usage import CPU, MeterStatus, Usage, Window
from tests.support.servers import wait_until

RANGE_JOULES = 262_143


class Zone:
    def __init__(self, folder, name, range_joules=RANGE_JOULES):
        folder.mkdir(parents=True)
        (folder / "name").write_text(name + "\n")
        if range_joules:
            (folder / "max_energy_range_uj").write_text(f"{range_joules * 10**6}\n")
        self.counter = folder / "energy_uj"
        self.wraps_at, self.joules = range_joules or RANGE_JOULES, 0
        self.add(0)

    def add(self, joules):
        self.joules = (self.joules + joules) % self.wraps_at
        self.counter.write_text(f"{round(self.joules * 1e6)}\n")


class Host:
    """One package that idles at 20 W, polled on a fake clock."""

    def __init__(self, root, range_joules=RANGE_JOULES):
        self.now = 0.0
        self.package = Zone(root / "intel-rapl:0", "package-0", range_joules)
        account = Account(RaplMeter(root), 200)
        self.sampler = Sampler(account, lambda: self.now)
        models = model.cpu_model(4), model.accelerator_model(None)
        self.ledger = Ledger({CPU: account}, *models, clock=lambda: self.now)
        self.draw(20, 1)

    def draw(self, watts, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            if watts is not None:
                self.package.add(watts / 10)
            self.sampler.poll()

    def job(self, *steps):
        """Each step is (watts, seconds), or something to do to the tree."""
        scope, start = self.ledger.begin(), self.now
        for step in steps:
            step() if callable(step) else self.draw(*step)
        usage = Usage(CPU, Window(start, self.now, self.now - start))
        return self.ledger.finish(scope, usage, 0)


@pytest.mark.parametrize("range_joules", [RANGE_JOULES, 400, 37])
def test_a_counter_that_wraps_once_or_often_loses_nothing(tmp_path, range_joules):
    energy = Host(tmp_path, range_joules).job((100, 5))
    assert energy.method == "measured"
    assert energy.joules == pytest.approx(500, rel=0.001)
    assert energy.components[0].idle_joules == pytest.approx(100, rel=0.001)


def test_a_fall_with_no_known_range_drops_that_interval_and_says_so(tmp_path):
    host = Host(tmp_path, range_joules=None)
    energy = host.job((100, 2), lambda: host.package.add(-150), (100, 2))
    assert energy.method == "attributed"
    assert energy.joules == pytest.approx(390 + 2, rel=0.001)
    assert energy.low_joules < 400 < energy.high_joules
    assert "dropped 0.10 s" in energy.notes[-1]
    assert "range is unknown" in energy.notes[-1]


@pytest.mark.parametrize("jump_joules", [30_000, -150])
def test_an_impossible_step_or_a_reset_is_rejected(tmp_path, jump_joules):
    host = Host(tmp_path)
    energy = host.job((100, 2), lambda: host.package.add(jump_joules), (100, 2))
    assert energy.joules == pytest.approx(392, rel=0.001)
    assert energy.high_joules < 500
    assert "kW" in energy.notes[-1]


@pytest.mark.parametrize("layout", ["class", "devices"])
def test_each_package_and_its_memory_are_counted_once(tmp_path, layout):
    real = tmp_path / "devices"
    zones = {
        "intel-rapl/intel-rapl:0": ("package-0", 1),
        "intel-rapl/intel-rapl:0/intel-rapl:0:0": ("core", 2),
        "intel-rapl/intel-rapl:0/intel-rapl:0:1": ("uncore", 4),
        "intel-rapl/intel-rapl:0/intel-rapl:0:2": ("dram", 8),
        "intel-rapl/intel-rapl:1": ("package-1-die-0", 16),
        "intel-rapl/intel-rapl:1/intel-rapl:1:0": ("dram", 32),
        "intel-rapl/intel-rapl:2": ("psys", 64),
        "intel-rapl-mmio/intel-rapl-mmio:0": ("package-0", 128),
    }
    steps = [(Zone(real / path, name), joules) for path, (name, joules) in zones.items()]
    (tmp_path / "class").mkdir()
    for path in ["intel-rapl", "intel-rapl-mmio", *zones]:
        (tmp_path / "class" / Path(path).name).symlink_to(real / path)
    meter = RaplMeter(tmp_path / layout)
    for zone, joules in steps:
        zone.add(joules)
    assert meter.read() == 1 + 8 + 16 + 32


@pytest.mark.parametrize("start_joules", [0, 5000])
@pytest.mark.parametrize("mirrored", [True, False])
def test_dies_that_mirror_one_counter_are_counted_once(tmp_path, mirrored, start_joules):
    zones = []
    for number in range(6):
        package, die = divmod(number, 3)
        joules = 10 if mirrored else 10 + die
        zones.append(
            (Zone(tmp_path / f"intel-rapl:{number}", f"package-{package}-die-{die}"), joules)
        )
        zones.append((Zone(tmp_path / f"intel-rapl:{number}:0", "dram"), joules))
    for zone, joules in zones:
        zone.add(start_joules * joules)
    meter = RaplMeter(tmp_path)
    for _ in range(3):
        for zone, joules in zones:
            zone.add(joules)
        assert meter.read() == (40 if mirrored else 132)
    assert ("die-1" in meter.detail) != mirrored


def test_a_mirror_is_found_though_its_counter_moves_between_two_reads(tmp_path, monkeypatch):
    for die in range(2):
        Zone(tmp_path / f"intel-rapl:{die}", f"package-0-die-{die}")
    counter = itertools.count(10**9, 61)
    monkeypatch.setattr(Path, "read_bytes", lambda _: b"%d" % next(counter))
    assert RaplMeter(tmp_path).detail == "counts package-0-die-0"


def test_the_first_short_job_is_within_bounds_whatever_the_models_watts(tmp_path, monkeypatch):
    zone, read = Zone(tmp_path / "intel-rapl:0", "package-0"), RaplMeter.read
    monkeypatch.setattr(RaplMeter, "read", lambda meter: zone.add(2) or read(meter))
    ledger = open_ledger([CPU], powercap_dir=tmp_path, cpu_watts=0.1, accelerator_watts=None)
    with contextlib.closing(ledger):
        wait_until(lambda: ledger.describe()[0].live)
        scope, now = ledger.begin(), time.monotonic()
        energy = ledger.finish(scope, Usage(CPU, Window(now, now + 0.001, 0.001)), 0)
    assert energy.method == "attributed"
    assert energy.low_joules < 400 * 0.001 < energy.high_joules


def test_permission_denied_falls_back_to_the_model_and_says_why(tmp_path, monkeypatch):
    Zone(tmp_path / "intel-rapl:0", "package-0")

    def refuse(path):  # File modes would not stop a test that runs as root.
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "read_bytes", refuse)
    ledger = open_ledger([CPU], powercap_dir=tmp_path, cpu_watts=4, accelerator_watts=None)
    rapl, _ = ledger.describe()
    assert not rapl.live
    assert "permission denied" in rapl.detail
    assert "grant" in rapl.detail
    energy = ledger.finish(ledger.begin(), Usage(CPU, Window(0, 1, 1)), 0)
    assert (energy.method, energy.joules) == ("modelled", 4)


def test_a_tree_without_a_package_is_no_meter(tmp_path):
    Zone(tmp_path / "intel-rapl:0", "psys")
    for folder in tmp_path, tmp_path / "absent":
        with pytest.raises(MeterError, match="no RAPL package"):
            RaplMeter(folder)


def test_a_counter_that_stands_still_is_not_zero_joules(tmp_path):
    host = Host(tmp_path)
    energy = host.job((0, 3))
    assert energy.method == "modelled"
    assert energy.joules == pytest.approx(12)
    assert "does not move" in energy.notes[0]


def test_one_failed_read_loses_nothing(tmp_path):
    host = Host(tmp_path)
    energy = host.job((100, 2), lambda: host.package.counter.write_text(""), (None, 0.1), (100, 2))
    assert energy.method == "measured"
    assert energy.joules == pytest.approx(400, rel=0.001)


def test_a_meter_that_vanishes_degrades_reports_until_it_returns(tmp_path):
    host = Host(tmp_path)
    energy = host.job((100, 3), host.package.counter.unlink, (None, 1))
    assert energy.method == "attributed"
    assert energy.low_joules < 400 < energy.high_joules
    assert "silent" in energy.notes[-1]

    assert host.job((None, 3)).method == "modelled"
    assert "cannot be read" in host.ledger.describe()[0].detail

    host.draw(20, 1)
    assert host.ledger.describe()[0].live
    assert host.job((100, 2)).joules == pytest.approx(200, rel=0.01)


def test_the_sampler_thread_brings_a_meter_to_life_and_ends_on_close(tmp_path, monkeypatch):
    zone = Zone(tmp_path / "intel-rapl:0", "package-0")
    read, polled = RaplMeter.read, threading.Semaphore(0)

    def draw_and_read(meter):
        polled.release()
        zone.add(2)
        return read(meter)

    monkeypatch.setattr(RaplMeter, "read", draw_and_read)
    threads = set(threading.enumerate())
    ledger = open_ledger([CPU], powercap_dir=tmp_path, cpu_watts=4, accelerator_watts=None)
    for _ in range(3):
        assert polled.acquire(timeout=30)
    assert ledger.describe() == [MeterStatus("rapl", "cpu", True, "counts package-0")]
    ledger.close()
    assert set(threading.enumerate()) <= threads
