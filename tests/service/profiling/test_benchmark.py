import asyncio
import math
from pathlib import Path

import pytest

from joulewire_protocol.errors import UnsupportedError
from joulewire_service.messages.results import Trial
from joulewire_service.messages.usage import CPU, Device, Usage, Window
from joulewire_service.profiling.benchmark import profile
from tests.support.simulated_device import GPU, Job, Simulation

FLOPS = 10**9


class Program:
    """A runner on the simulated device. Each precision is (seconds, watts, error), or an error."""

    def __init__(self, simulation, device=GPU, **precisions):
        self.simulation, self.device, self.precisions = simulation, device, precisions
        self.progress = []
        simulation.advance(0.5)

    async def warm_up(self, executor, precision, limit_seconds):
        if isinstance(outcome := self.precisions[precision], BaseException):
            raise outcome
        seconds, watts, error = outcome
        scope = self.simulation.ledger.begin()
        self.simulation.occupy(Job(seconds + 0.2, watts))
        self.simulation.ledger.abandon(scope)
        # A lone call is slower than one of many.
        return Trial(self.device, repr(error), FLOPS, seconds + 2e-4)

    async def repeat(self, executor, precision, count):
        scope = self.simulation.ledger.begin()
        usage = self._calls(precision, count)
        return usage, self.simulation.ledger.finish(scope, usage, 0, steady=True)

    def _calls(self, precision, count):
        seconds, watts, _ = self.precisions[precision]
        if self.device == GPU:
            return self.simulation.occupy(Job(seconds * count, watts))
        start = self.simulation.now
        self.simulation.advance(seconds * count)
        return Usage(self.device, Window(start, self.simulation.now, seconds * count))

    def profile(self, tolerance=None, limit=60):
        async def sleep(seconds):
            self.simulation.advance(seconds)

        start = self.simulation.now
        result = asyncio.run(
            profile(
                self.simulation.ledger,
                [("xla", precision) for precision in self.precisions],
                self,
                tolerance=tolerance,
                time_limit_seconds=limit,
                on_progress=lambda *step: self.progress.append(step),
                clock=self.simulation.clock,
                sleep=sleep,
            )
        )
        self.seconds = self.simulation.now - start
        return result


@pytest.fixture
def simulation(monkeypatch):
    return Simulation(monkeypatch)


def profile_error(simulation):
    result = Program(simulation, native=(1e-3, 100, 0), tf32=(1e-3, 300, 0)).profile()
    for row, truth in zip(result.rows, [0.1, 0.3], strict=True):
        assert row.method == "measured"
        assert row.joules == pytest.approx(truth, rel=0.05)
        assert row.low_joules <= truth <= row.high_joules
        assert row.spread_joules < 0.05 * truth
        assert row.seconds == pytest.approx(1e-3)
        assert row.gflop_per_joule == pytest.approx(1 / truth, rel=0.05)
    assert result.idle_watts["nvml"] == pytest.approx(50, rel=0.07)
    return max(abs(result.rows[0].joules / 0.1 - 1), abs(result.rows[1].joules / 0.3 - 1))


@pytest.mark.parametrize("seed", range(5))
def test_a_one_millisecond_job_lands_within_five_percent(monkeypatch, seed):
    profile_error(Simulation(monkeypatch, seed))


@pytest.mark.slow
def test_the_figure_in_the_docs(monkeypatch):
    worst = max(profile_error(Simulation(monkeypatch, seed)) for seed in range(200))
    page = (Path(__file__).parents[3] / "docs/energy.md").read_text()
    assert f"400 profile rows of a 1 ms job | 5% | {worst:.1%} |" in page


@pytest.mark.parametrize(
    ("tolerance", "best"), [(None, "bfloat16"), (1e-3, "tf32"), (1e-7, "native"), (0, None)]
)
def test_best_is_the_cheapest_within_the_tolerance(simulation, tolerance, best):
    result = Program(
        simulation,
        native=(4e-3, 200, 1e-7),
        tf32=(2e-3, 300, 1e-4),
        bfloat16=(1e-3, 300, 1e-2),
        float16=(1e-4, 300, math.inf),
        float32=(1e-4, 300, math.nan),
    ).profile(tolerance)
    assert (result.best and result.best.precision) == best
    notes = " ".join(result.notes)
    assert ("no tolerance" in notes) == (tolerance is None)
    assert ("no row has an error within 0" in notes) == (best is None)
    assert "too close" not in notes
    assert "rests on the model" not in notes


class Noisy(Program):
    """The machine slows by 30% in a second, and each batch's pace is also off at random."""

    def _calls(self, precision, count):
        drift = 1 + 0.3 * (self.simulation.now - 1000)
        return super()._calls(precision, count * drift * self.simulation.random.gauss(1, 0.08))


def test_spreads_cover_noise_and_drift(monkeypatch):
    apart = 0
    for seed in range(100):
        call = (1e-3, 50, 0)
        first, second = (
            Noisy(Simulation(monkeypatch, seed), CPU, native=call, tf32=call).profile().rows
        )
        apart += abs(first.joules - second.joules) > first.spread_joules + second.spread_joules
    assert apart <= 2


def test_candidates_take_turns(simulation):
    program = Program(simulation, native=(1e-3, 100, 0), tf32=(1e-3, 300, 0))
    program.profile()
    turns = [step.split()[-1] for _, _, step in program.progress if step.startswith("repeating")]
    assert turns == ["native", "tf32"] * 3


def test_a_candidate_that_fails_in_a_later_turn_costs_no_other_row(simulation):
    class Failing(Program):
        async def repeat(self, executor, precision, count):
            if precision == "tf32" and self.simulation.now > 1008:
                raise UnsupportedError("no more")
            return await super().repeat(executor, precision, count)

    result = Failing(simulation, tf32=(1e-3, 300, 0), native=(1e-3, 100, 0)).profile()
    assert [row.name for row in result.rows] == ["xla native"]
    assert [failure.name for failure in result.failures] == ["xla tf32"]


def test_on_a_lossy_card_no_row_carries_the_power_of_the_one_before(monkeypatch):
    simulation = Simulation(monkeypatch, power_seconds=1, loss_seconds=0.01)
    rows = Program(simulation, native=(1e-3, 100, 0), tf32=(1e-3, 300, 0)).profile().rows
    assert [row.joules for row in rows] == pytest.approx([0.1, 0.3], rel=0.05)


def test_rows_too_close_to_tell_apart_are_named(simulation):
    program = Program(simulation, native=(1e-3, 200, 0), float32=(1.01e-3, 200, 0))
    assert any("too close" in note for note in program.profile().notes)


def test_with_only_the_model_a_profile_is_quick_and_says_so(simulation):
    program = Program(simulation, CPU, native=(1e-5, 50, 0), float64=(2e-5, 50, 0))
    result = program.profile()
    assert program.seconds < 1.5
    assert [row.joules for row in result.rows] == pytest.approx([3.5e-5, 7e-5])
    assert result.idle_watts == {}
    assert any("rests on the model" in note for note in result.notes)


def test_rows_without_an_energy_figure_are_kept_but_not_ranked(simulation):
    result = Program(simulation, Device("tpu", "TPU"), native=(1e-3, 50, 0)).profile()
    [row] = result.rows
    assert (row.method, row.joules, row.gflop_per_joule) == ("unavailable", None, None)
    assert result.best is None
    assert "--accelerator-watts" in str(result)


def test_a_failing_precision_costs_only_its_row(simulation):
    program = Program(simulation, tf32=UnsupportedError("no tf32 here"), native=(1e-3, 200, 0))
    result = program.profile()
    assert [row.precision for row in result.rows] == ["native"]
    assert result.rows[0].method == "measured"
    [failure] = result.failures
    assert (failure.name, failure.code, failure.reason) == (
        "xla tf32",
        "unsupported",
        "no tf32 here",
    )
    assert [done for done, _, _ in program.progress] == [0, 1, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("limit", [2, 5, 12])
def test_a_tight_time_limit_is_kept(simulation, limit):
    call = (1e-3, 200, 0)
    program = Program(simulation, native=call, float32=call, float64=call)
    result = program.profile(limit=limit)
    assert program.seconds <= limit
    assert len(result.rows) == 3
    assert all(row.low_joules <= 0.2 <= row.high_joules for row in result.rows)
    assert any("cut batches short" in note for note in result.notes) == (limit < 12)


def test_a_call_that_cannot_be_repeated_in_time_loses_its_row(simulation):
    result = Program(simulation, native=(1e-3, 200, 0), float64=(4, 200, 0)).profile(limit=10)
    assert [row.precision for row in result.rows] == ["native"]
    assert "--profile-seconds" in result.failures[0].reason
