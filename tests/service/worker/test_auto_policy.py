"""The choices of `auto`, on a clock that only the simulated runs move."""

import math
from itertools import groupby

import pytest

from joulewire_protocol.graph.cost import Cost
from joulewire_protocol.reports import NO_TIME_TO_COMPILE, REFERENCE_IS_FASTER
from joulewire_service.worker import auto_policy
from joulewire_service.worker.auto_policy import AutoPolicy, GivenUp

NODES = 100


class Program:
    """It takes a second to compile. A call is `r` or `x`, after a `g` if a run was given up."""

    def __init__(self, monkeypatch, estimate, *, presumed=None, steps=NODES, flops=0):
        cost = Cost(flops, 1, 0, 1.0, estimate, presumed or estimate, steps, exact=presumed is None)
        self.policy, self.now, self.compiled = AutoPolicy(cost, cores=2), 0.0, False
        monkeypatch.setattr(auto_policy, "clock", lambda: self.now)

    def call(self, reference, xla, seconds_left=300, import_seconds=0):
        policy, story = self.policy, ""
        self.reason = policy.choose(
            seconds_left, compiled=self.compiled, import_seconds=import_seconds
        )
        if self.reason:
            policy.start()
            try:
                for _ in range(NODES):
                    policy.checkpoint()
                    self.now += reference / NODES
                policy.finish(on_reference=True)
                return "r"
            except GivenUp:
                policy.give_up(for_good=False)
                story = "g"
        self.compiled = True
        policy.start()
        self.now += xla
        policy.finish(on_reference=False)
        return story + "x"

    def calls(self, count, *times, **options):
        return "".join(self.call(*times, **options) for _ in range(count))


@pytest.fixture
def program(monkeypatch):
    return lambda *arguments, **options: Program(monkeypatch, *arguments, **options)


def test_xla_comes_once_the_reference_has_used_a_compile_s_time(program):
    assert program(0.3).calls(20, 0.3, 0.01) == "rrrr" + "x" * 16


def test_the_time_that_counts_is_the_measured_one(program):
    assert program(1.9).calls(12, 0.11, 0.01) == "r" * 10 + "xx"


def test_a_run_that_would_cost_over_two_compiles_starts_on_xla(program):
    assert program(1.9).call(1.9, 0.1) == "r"
    assert program(2.1).call(2.1, 0.1) == "x"
    assert program(0.001, presumed=2.1).call(0.001, 0.001) == "x"


@pytest.mark.parametrize(("xla", "last"), [(0.2, "x"), (0.33, "x"), (0.36, "r"), (3, "r")])
def test_xla_is_left_only_for_a_clear_win(program, xla, last):
    assert program(0.3).calls(20, 0.3, xla) == "rrrrxxx" + last * 13


def test_a_program_that_began_on_xla_finds_a_faster_reference(program):
    chain = program(10)
    assert chain.calls(10, 3, 5) == "xxx" + "r" * 7
    assert chain.reason == REFERENCE_IS_FASTER


def test_a_slower_reference_is_tried_briefly_and_a_hopeless_one_never(program):
    assert program(10).calls(10, 6, 5) == "xxxrrrxxxx"
    slow = program(10)
    assert slow.calls(10, 1000, 5) == "xxxgxgxgxxxxx"
    assert slow.now <= 10 * 5 + 3 * 20
    assert set(program(100).calls(200, 100, 5)) == {"x"}
    assert set(program(10, steps=10**7).calls(200, 40, 5)) == {"x"}


def test_only_matrix_products_are_expected_to_gain_from_more_cores(program):
    assert program(20, flops=100).calls(4, 3, 5) == "xxxr"
    assert program(20).calls(4, 3, 5) == "xxxx"


@pytest.mark.parametrize("noisy", range(1, 10))
@pytest.mark.parametrize(("reference", "xla", "winner"), [(3, 5, "r"), (5, 3, "x")])
def test_a_cold_run_and_a_noisy_one_do_not_decide(program, noisy, reference, xla, winner):
    chain, story = program(10), ""
    for number in range(20):
        cold_reference, cold_xla = not {"r", "g"} & set(story), "x" not in story
        noise = 50 if number == noisy else 1
        story += chain.call(reference * noise * (1 + cold_reference), xla * noise * (1 + cold_xla))
    assert story[-10:] == winner * 10


def test_a_long_spell_of_noise_is_put_right_and_retrials_grow_rare(program):
    small = program(0.3)
    assert small.calls(7, 0.3, 5) == "rrrrxxx"
    assert small.calls(100, 0.3, 0.2).rstrip("x") == "r" * 31
    story = program(0.3).calls(3000, 0.3, 0.5)
    assert [len(list(run)) for kind, run in groupby(story) if kind == "x"] == [3, 1, 1, 1, 1]


def test_a_run_that_outlasts_a_compile_is_given_up(program):
    loop = program(0.001, presumed=1)
    assert loop.calls(3, 0.01, 0.01) + loop.call(10, 0) == "rrrgx"
    assert loop.now == pytest.approx(1.1, abs=0.11)


def test_calls_whose_work_depends_on_values_are_not_compared(program):
    loop = program(0.001, presumed=1)
    assert loop.call(0.001, 0) + loop.calls(200, 0.6, 0.5) == "rrr" + "x" * 198


def test_a_switch_waits_for_a_call_that_has_time_for_it(program):
    small = program(0.3)
    assert small.calls(10, 0.3, 0.01, seconds_left=2) == "r" * 10
    assert small.calls(3, 0.3, 0.01, seconds_left=6, import_seconds=5) == "rrr"
    assert small.reason == NO_TIME_TO_COMPILE
    assert small.call(0.3, 0.01, seconds_left=6) == "x"


def test_an_import_does_not_raise_the_price_of_a_compile(program):
    assert program(0.3).calls(5, 0.3, 0.01, import_seconds=5) == "rrrrx"


def test_a_run_goes_on_if_there_is_no_time_to_compile_instead(program):
    assert program(0.1).call(1.5, 0, seconds_left=2) == "r"
    assert program(0.1).call(1.5, 0, seconds_left=20) == "gx"


def test_a_deadline_that_the_reference_cannot_meet_compiles_for_the_next_call(program):
    small = program(0.3)
    assert small.call(0.3, 0.01) + small.call(0.3, 0.01, seconds_left=0.2) == "rx"
    assert program(0.001, presumed=1).call(math.inf, 0.01, seconds_left=2) == "x"


def test_a_trial_waits_for_a_call_that_has_time_for_it(program):
    chain = program(10)
    assert chain.calls(10, 3, 5, seconds_left=12) + chain.call(3, 5) == "x" * 10 + "r"
