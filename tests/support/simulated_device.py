"""A device of known power on a fake clock. The ledger sees only a fake NVML's counter."""

import heapq
import itertools
import random
from dataclasses import dataclass

import pynvml

from joulewire_service.energy import Ledger, model
from joulewire_service.energy.attribution import Account
from joulewire_service.energy.nvml import NvmlMeter
from joulewire_service.energy.sampler import Sampler
from joulewire_service.messages.usage import CPU, Device, Energy, Usage, Window

GPU = Device("gpu", "Simulated", "GPU-0")


@dataclass
class Card:
    """What NVML says of one board. None is "not supported"; an exception is raised."""

    millijoules: object = 0
    milliwatts: object = None
    limit_milliwatts: object = 400_000
    mig_uuids: tuple = ()


def install_cards(monkeypatch, cards):
    """Replace the pynvml functions that we call; `cards` maps a UUID to its `Card`."""

    def answer(value):
        if value is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        if isinstance(value, Exception):
            raise value
        return value

    parents = {mig: uuid for uuid, card in cards.items() for mig in card.mig_uuids}

    def by_uuid(uuid):
        if uuid not in cards | parents:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: list(cards)[index],
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": parents.__getitem__,
        "nvmlDeviceGetUUID": lambda handle: handle,
        "nvmlDeviceGetMigMode": lambda handle: answer([1, 1] if cards[handle].mig_uuids else None),
        "nvmlDeviceGetEnforcedPowerLimit": lambda handle: answer(cards[handle].limit_milliwatts),
        "nvmlDeviceGetPowerUsage": lambda handle: answer(cards[handle].milliwatts),
        "nvmlDeviceGetTotalEnergyConsumption": lambda handle: answer(cards[handle].millijoules),
    }.items():
        monkeypatch.setattr(pynvml, name, function)


@dataclass(eq=False)
class Job:
    seconds: float
    watts: float  # of the whole device, were the job alone on it
    device: Device = GPU
    compile_seconds: float = 0.0
    true_joules: float = 0.0
    energy: Energy | None = None

    @property
    def component(self):
        return self.energy.components[0]

    @property
    def is_within_bounds(self):
        return self.component.low_joules <= self.true_joules <= self.component.high_joules


class Simulation:
    """Overlapping jobs take turns on the device, so each has 1/n of its own power.

    The counter moves every 100 ms at a random phase and reads up to 2% off; idle power wanders;
    polls and replies come late by random amounts. Another process draws `foreign_watts`, which
    is no job's. With `power_seconds`, the card also tells its power, as the mean of that time.
    Each read of the counter makes it lose `loss_seconds` of energy.
    """

    def __init__(
        self,
        monkeypatch,
        seed=0,
        *,
        idle_watts=50.0,
        card=None,
        accelerator_watts=None,
        headroom_watts=1000.0,
        foreign_watts=0.0,
        power_seconds=None,
        loss_seconds=0.0,
    ):
        self.random = random.Random(seed)
        self.now = 1000.0
        self.true_joules = 0.0
        self.card = card or Card()
        self.publish = self._publish_counter
        self.idle_watts = self._idle_now = idle_watts
        self.gain = self.random.uniform(0.98, 1.02)
        self._running = []
        self._events = []
        self._order = itertools.count()
        self.foreign_watts, self.loss_seconds = foreign_watts, loss_seconds
        self.counter_reads, self._lost_joules, self._published_joules = 0, 0.0, 0.0
        self.power_gain, self._totals = 1.0, None
        if power_seconds:
            ticks = round(power_seconds / 0.1)
            self._totals = [(self.now - n / 10, -self.watts * n / 10) for n in range(ticks, 0, -1)]
            self.card.milliwatts = int(self.watts * 1e3)
        install_cards(monkeypatch, {GPU.uuid: self.card})
        read = pynvml.nvmlDeviceGetTotalEnergyConsumption

        def read_and_lose(handle):
            self.counter_reads += 1
            self._lost_joules += self.watts * self.loss_seconds
            return read(handle)

        monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", read_and_lose)
        self.account = Account(NvmlMeter(GPU.uuid, self.clock), headroom_watts)
        self._sampler = Sampler(self.account, self.clock)
        self.ledger = Ledger(
            {CPU: "none here", GPU: self.account},
            model.cpu_model(3.5),
            model.accelerator_model(accelerator_watts),
            clock=self.clock,
        )
        self.after(self.random.uniform(0, 0.1), self._tick)
        self.after(0, self._poll)

    def clock(self):
        return self.now

    @property
    def watts(self):
        running = self._running
        own = sum(map(self._own_watts, running)) / len(running) if running else self._idle_now
        return own + self.foreign_watts

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def advance(self, seconds):
        until = self.now + seconds
        while self._events[0][0] <= until:
            moment, _, action = heapq.heappop(self._events)
            self._draw_power(moment)
            action()
        self._draw_power(until)

    def occupy(self, job):
        """Run a job on the device now, with no word to the ledger."""
        start = self.now
        self._running.append(job)
        self.advance(job.seconds)
        self._running.remove(job)
        return Usage(GPU, Window(start, self.now, 0.0))

    def submit(self, job, then=lambda: None):
        """Take a job through the ledger as the server would, and call `then` on its reply."""
        scope = self.ledger.begin()
        on_card = self._running if job.device == GPU else []

        def start():
            on_card.append(job)
            window = Window(self.now, self.now + job.seconds, job.seconds)
            self.after(job.seconds, lambda: end(window))

        def end(window):
            on_card.remove(job)
            self.after(self.random.uniform(1e-4, 5e-4), lambda: reply(window))

        def reply(window):
            job.energy = self.ledger.finish(scope, Usage(job.device, window), 0)
            then()

        self.after(job.compile_seconds + self.random.uniform(1e-4, 5e-4), start)
        return job

    def run(self, job):
        self.submit(job)
        self.advance(job.compile_seconds + job.seconds + 0.002)
        return job

    def _own_watts(self, job):
        return job.watts - self.idle_watts + self._idle_now

    def _draw_power(self, until):
        seconds = until - self.now
        self.true_joules += self.watts * seconds
        for job in self._running:
            job.true_joules += self._own_watts(job) * seconds / len(self._running)
        self.now = until

    def _publish_counter(self):
        if self.loss_seconds:  # it cannot lose more than was drawn since it last moved
            self._lost_joules = min(self._lost_joules, self.true_joules - self._published_joules)
        self._published_joules = self.true_joules - self._lost_joules
        self.card.millijoules = round(self._published_joules * self.gain * 1e3)

    def _tick(self):
        self.publish()
        if self._totals:
            then, joules = self._totals.pop(0)
            self._totals.append((self.now, self.true_joules))
            watts = (self.true_joules - joules) / (self.now - then)
            self.card.milliwatts = int(watts * self.power_gain * 1e3)
        self._idle_now = self.idle_watts * self.random.uniform(0.96, 1.04)
        self.after(0.1, self._tick)

    def _poll(self):
        self._sampler.poll()
        self.after(self.account.meter.poll_seconds + self.random.uniform(0, 0.005), self._poll)
