"""Every task is closed in the ledger, however it ends."""

import time
from unittest.mock import Mock

import pytest

from joulewire_service.energy import Ledger, model
from joulewire_service.messages import tasks
from joulewire_service.messages.results import Failure
from joulewire_service.messages.usage import CPU, Device, Usage, Window
from joulewire_service.pool.metering import MeteredTask, total
from tests.support.simulated_device import GPU, Job, Simulation

CARD = Device("gpu", "card", "GPU-0")
LOST = Failure("worker_lost", "the worker died")


def run_on(executor):
    return tasks.RunTask("id", "identity", "bundle", tasks.KeepReply(), executor)


def modelled_ledger():
    return Ledger({}, model.cpu_model(4.0), model.accelerator_model(None))


@pytest.mark.parametrize(
    ("task", "device"),
    [
        (run_on("reference"), CPU),
        (run_on("xla"), CARD),
        (run_on("auto"), CARD),
        (tasks.Repeat("id", "xla", "native", 1), CARD),
        (tasks.InspectTask("id", "key"), CPU),
    ],
)
def test_only_a_task_that_may_use_the_card_is_metered_on_it(task, device):
    ledger = Mock()
    MeteredTask(ledger, CARD, task).close(LOST, None)
    ledger.begin.assert_called_once_with(device)
    assert ledger.finish.call_args.args[0] is ledger.begin.return_value


def test_a_killed_task_is_charged_for_the_time_that_it_held_its_worker():
    metered = MeteredTask(modelled_ledger(), CPU, run_on("xla"))
    time.sleep(0.05)
    usage, energy = metered.close(LOST, None)
    assert usage.run.seconds >= 0.05
    assert (energy.method, energy.joules) == ("modelled", 4 * usage.run.seconds)


@pytest.mark.parametrize(("device", "expected"), [(CPU, 12.0), (CARD, None)])
def test_a_profile_costs_the_sum_of_its_steps_unless_one_is_unknown(device, expected):
    ledger = modelled_ledger()
    usages = [Usage(CPU, Window(0, 1, 1)), Usage(device, Window(2, 4, 2))]
    usage, energy = total([(each, ledger.finish({}, each, 0)) for each in usages], device)
    assert (usage.run, energy.joules) == (Window(0, 4, 3), expected)


@pytest.mark.parametrize(("used", "joules"), [(CPU, [32]), (CARD, [200, 32])])
def test_a_profile_has_a_component_for_each_device_that_it_used_with_its_overhead(used, joules):
    ledger = Ledger({}, model.cpu_model(4.0), model.accelerator_model(100))
    usages = [Usage(CPU, Window(0, 1, 1)), Usage(used, Window(4, 6, 2), Window(1, 4, 3))]
    usages.append(Usage(CPU, Window(6, 7, 1), None, Window(7, 8, 1)))
    usage, energy = total([(each, ledger.finish({}, each, 0)) for each in usages], CARD)
    assert usage.device == used
    assert [(each.low_joules, each.joules, each.high_joules) for each in energy.components] == [
        (each / 2, each, each * 2) for each in joules
    ]
    assert (energy.joules, energy.compile_joules) == (sum(joules), 0)
    assert not energy.overhead


def test_each_component_of_a_profile_has_the_weakest_method_of_its_steps(monkeypatch):
    simulation = Simulation(monkeypatch)
    simulation.advance(1)
    energies = [simulation.run(Job(seconds, 200)).energy for seconds in (3, 0.01)]
    _, energy = total([(Usage(GPU, Window(0, 1, 1)), each) for each in energies], GPU)
    methods = [(each.source, each.method) for each in energy.components]
    assert methods == [("nvml", "attributed"), ("cpu-model", "modelled")]
