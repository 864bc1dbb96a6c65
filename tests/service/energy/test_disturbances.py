"""Other processes, lossy counters and unknown limits, against a simulated device's truth."""

import random

import pynvml
import pytest

from joulewire_service.messages import tasks
from joulewire_service.messages.results import Failure
from joulewire_service.messages.usage import Usage, Window
from joulewire_service.pool import metering
from tests.support.simulated_device import GPU, Card, Job, Simulation


class Books:
    """Runs jobs, and keeps the ledger's counts and charges beside the truth."""

    def __init__(self, simulation):
        self.simulation, self.jobs, self.counts = simulation, [], []
        self.charged = self.metered = self.most_ahead = 0.0

    def take(self):
        for count in self.simulation.ledger.take_metered():
            assert 0 <= count.low_joules <= count.joules <= count.high_joules
            self.counts.append(count)
            self.metered += count.joules
        self.most_ahead = max(self.most_ahead, self.charged - self.metered)

    def work(self, seconds, lengths, powers, pause_seconds=0.0, workers=1):
        """Returns the jobs."""
        simulation, first = self.simulation, len(self.jobs)
        draw, end = simulation.random, simulation.now + seconds

        def start():
            job = Job(draw.uniform(*lengths), draw.choice(powers))
            simulation.submit(job, lambda: reply(job))

        def reply(job):
            self.jobs.append(job)
            self.charged += job.component.joules
            self.take()
            if simulation.now < end:
                simulation.after(draw.uniform(0, 2 * pause_seconds), start)

        for _ in range(workers):
            start()
        simulation.advance(seconds + lengths[1] + 2 * pause_seconds + 0.01)
        return self.jobs[first:]

    def check_counts(self):
        """After a rest, when the readings have caught up with all but a moment of idle power."""
        simulation = self.simulation
        simulation.advance(1.5)
        self.take()
        unread = 0.4 * simulation.watts
        assert sum(each.low_joules for each in self.counts) <= simulation.true_joules
        assert simulation.true_joules - unread <= sum(each.high_joules for each in self.counts)
        assert self.charged <= self.metered


def outside(jobs):
    return sum(not job.is_within_bounds for job in jobs)


def ratio(jobs):
    return sum(job.component.joules for job in jobs) / sum(job.true_joules for job in jobs)


def after_a_burst(simulation, watts, seconds):
    simulation.advance(1)
    simulation.foreign_watts = watts
    simulation.advance(seconds)
    simulation.foreign_watts = 0
    simulation.ledger.take_metered()
    return Books(simulation)


def test_jobs_after_another_process_do_not_pay_its_power(monkeypatch):
    books = after_a_burst(Simulation(monkeypatch, idle_watts=10), 60, 1.5)
    jobs = books.work(20, (0.002, 0.01), [20])
    assert outside(jobs) == 0
    assert books.charged <= books.metered
    assert ratio(jobs) == pytest.approx(1, abs=0.1)
    assert books.simulation.account.history.idle_watts < 20


@pytest.mark.parametrize("seed", range(12))
def test_whatever_another_process_drew_charges_keep_to_the_meter(monkeypatch, seed):
    draw = random.Random(seed)
    idle, foreign = draw.choice([5, 20, 80]), draw.choice([5, 60, 250])
    simulation = Simulation(monkeypatch, seed, idle_watts=idle)
    books = after_a_burst(simulation, foreign, draw.uniform(0.3, 5))
    powers = [idle + draw.choice([0, 10, 100, 300]) for _ in range(2)]
    lengths = draw.choice([(0.001, 0.01), (0.01, 0.3), (0.5, 2)])
    jobs = books.work(20, lengths, powers, draw.choice([0, 0.002]), draw.choice([1, 3]))
    assert outside(jobs) == 0
    assert books.most_ahead <= 0.3 * (max(powers) + foreign)
    assert ratio(jobs) == pytest.approx(1, abs=0.15)


def test_an_idle_power_that_is_only_a_little_too_high_runs_up_no_debt(monkeypatch):
    books = after_a_burst(Simulation(monkeypatch, idle_watts=100), 9, 1.5)
    books.simulation.account.history._idle.learn = lambda *_, **__: None
    books.work(120, (0.005, 0.02), [100])
    assert books.most_ahead <= 0.3 * 100


def test_idle_power_is_relearnt_from_the_gaps_between_jobs(monkeypatch):
    books = after_a_burst(Simulation(monkeypatch), 60, 1.5)
    books.work(10, (0.005, 0.05), [250], pause_seconds=0.025)
    assert books.simulation.account.history.idle_watts == pytest.approx(50, rel=0.3)
    assert ratio(books.work(10, (0.005, 0.05), [250], 0.025)) == pytest.approx(1, abs=0.07)


def test_a_process_that_was_there_from_the_start_is_no_floor_once_it_has_gone(monkeypatch):
    simulation = Simulation(monkeypatch, idle_watts=10, foreign_watts=60)
    books = after_a_burst(simulation, 60, 1)
    jobs = books.work(10, (0.002, 0.01), [15, 40])
    assert outside(jobs[50:]) == 0


@pytest.mark.parametrize(("watts", "pause_seconds"), [(150, 0.02), (600, 0.05), (90, 0.1)])
def test_without_a_limit_short_jobs_show_how_much_the_device_can_draw(
    monkeypatch, watts, pause_seconds
):
    card = Card(limit_milliwatts=None)
    books = Books(Simulation(monkeypatch, idle_watts=10, card=card, headroom_watts=14))
    books.simulation.advance(1)
    books.work(10, (0.004, 0.006), [watts], pause_seconds)
    assert outside(books.work(10, (0.004, 0.006), [watts], pause_seconds)) == 0


def test_a_counter_that_loses_energy_at_each_read_is_spared(monkeypatch):
    simulation = Simulation(monkeypatch, power_seconds=1, loss_seconds=0.01)
    simulation.advance(10)
    reads = simulation.counter_reads
    job = simulation.run(Job(10, 114))
    assert simulation.counter_reads - reads <= 10
    assert job.is_within_bounds
    assert job.component.joules == pytest.approx(1140, rel=0.05)
    assert job.component.high_joules < 1.5 * job.component.joules
    assert any("loses energy" in note for note in job.energy.notes)


def random_work(books, draw):
    for _ in range(5):
        lengths = draw.choice([(0.002, 0.02), (0.05, 0.6), (1, 4)])
        powers = draw.choice([[100], [390], [100, 300]])
        books.work(draw.uniform(1, 6), lengths, powers, draw.choice([0, 0.3]), draw.choice([1, 2]))
        books.simulation.advance(draw.choice([0, 2]))


@pytest.mark.parametrize("loss_seconds", [0.0005, 0.002, 0.005, 0.01, 0.02, 0.04])
@pytest.mark.parametrize("seed", range(4))
def test_bounds_hold_on_a_lossy_card_from_its_first_second(monkeypatch, seed, loss_seconds):
    power_seconds = [1, 0.1][seed % 2]
    books = Books(
        Simulation(monkeypatch, seed, power_seconds=power_seconds, loss_seconds=loss_seconds)
    )
    books.simulation.advance(0.6)
    random_work(books, random.Random(seed))
    assert outside(books.jobs) == 0
    books.check_counts()
    assert books.metered == pytest.approx(books.simulation.true_joules, rel=0.08)


@pytest.mark.parametrize(("seed", "loss_seconds"), [(58, 0.0052), (28, 0.0005)])
def test_a_change_of_sensor_under_load_loses_nothing(monkeypatch, seed, loss_seconds):
    test_bounds_hold_on_a_lossy_card_from_its_first_second(monkeypatch, seed, loss_seconds)


@pytest.mark.parametrize("seed", range(8))
def test_a_sound_counter_is_trusted_soon_and_through_any_load(monkeypatch, seed):
    books = Books(Simulation(monkeypatch, seed, power_seconds=[1, 0.1][seed % 2]))
    books.simulation.advance(6)
    assert books.simulation.account.meter.lag_seconds == 0
    random_work(books, random.Random(seed))
    assert books.simulation.account.meter.notes == ()
    assert outside(books.jobs) == 0
    books.check_counts()


@pytest.mark.parametrize("loss_seconds", [0.005, 0.01, 0.02])
@pytest.mark.parametrize("seconds", [8, 30])
def test_a_loss_that_begins_with_a_job_is_in_its_bounds(monkeypatch, loss_seconds, seconds):
    books = Books(Simulation(monkeypatch, power_seconds=1))
    books.simulation.advance(6)
    books.simulation.loss_seconds = loss_seconds
    [job] = books.work(0, (seconds + 3, seconds + 3), [300])
    assert job.is_within_bounds
    assert job.component.method == "attributed"
    books.check_counts()


@pytest.mark.parametrize("sensor", ["gain", "power_gain"])
@pytest.mark.parametrize("gain", [0.5, 0.8, 1.5])
def test_when_polling_is_not_the_cause_the_bounds_cover_both_sensors(monkeypatch, sensor, gain):
    simulation = Simulation(monkeypatch, power_seconds=1)
    setattr(simulation, sensor, gain)
    simulation.advance(15)
    for seconds in (3, 20, 3):
        job = simulation.run(Job(seconds, 200))
        assert job.is_within_bounds
        assert any("disagreed" in note for note in job.energy.notes)


@pytest.mark.parametrize("start_seconds", [0, 0.15, 3])
def test_counts_hold_the_truth_across_resets_and_outages(monkeypatch, start_seconds):
    books = Books(simulation := Simulation(monkeypatch))
    simulation.advance(start_seconds)
    for _ in range(2):
        books.take()
        simulation.card.millijoules = -1  # until the next tick
        simulation.advance(0.3)
    books.work(3, (0.01, 0.1), [300])
    publish, simulation.publish = simulation.publish, lambda: None
    simulation.card.millijoules = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    simulation.occupy(Job(5, 390))
    books.take()
    assert simulation.ledger.take_metered() == []
    simulation.publish = publish
    books.check_counts()
    assert books.metered < simulation.true_joules


@pytest.mark.parametrize("killed", [True, False])
def test_an_attempt_that_ends_badly_pays_for_all_its_time_on_the_card(monkeypatch, killed):
    simulation = Simulation(monkeypatch)
    monkeypatch.setattr(metering, "time", type("Time", (), {"monotonic": simulation.clock}))
    simulation.advance(1)
    start, before = simulation.now, simulation.true_joules
    task = tasks.RunTask("id", "identity", "bundle", tasks.KeepReply(), "xla")
    metered = metering.MeteredTask(simulation.ledger, GPU, task)
    simulation.advance(4)  # compiling
    simulation.occupy(Job(3, 300))
    told = None if killed else Usage(GPU, Window(start, simulation.now, 7))
    usage, energy = metered.close(Failure("worker_lost", "it ended"), told)
    card, host = energy.components
    assert (usage.device, usage.run.seconds) == (GPU, pytest.approx(7))
    assert card.joules == pytest.approx(simulation.true_joules - before, rel=0.05)
    assert host.joules == pytest.approx(7 * 3.5)
