"""Finding the machine's meters at start-up, and opening the ledger on them."""

import time
from collections.abc import Sequence
from pathlib import Path

from joulewire_service.energy import model
from joulewire_service.energy.attribution import Account
from joulewire_service.energy.ledger import Ledger
from joulewire_service.energy.meter import MeterError
from joulewire_service.energy.nvml import MOST_CARD_WATTS, NvmlMeter
from joulewire_service.energy.rapl import RaplMeter
from joulewire_service.energy.sampler import Sampler
from joulewire_service.messages.usage import CPU, Device

# The rating of the largest server processors. The model's watts are a mean, and bound nothing.
_MOST_PACKAGE_WATTS = 500.0
_FIRST_READING_SECONDS = 0.6


def open_ledger(
    devices: Sequence[Device],
    *,
    powercap_dir: Path,
    cpu_watts: float | None,
    accelerator_watts: float | None,
) -> Ledger:
    """Probe the host and the workers' devices, and start a sampler on each meter found.

    Where there is a meter, this blocks for a few tenths of a second to read its idle power.
    """
    cpu_model = model.cpu_model(cpu_watts)
    meters: dict[Device, Account | str] = {}
    try:
        rapl = RaplMeter(powercap_dir)
        meters[CPU] = Account(rapl, _MOST_PACKAGE_WATTS * rapl.packages)
    except MeterError as error:
        meters[CPU] = str(error)
    boards: dict[str, Account] = {}
    for device in dict.fromkeys(devices):
        if device.kind == "gpu":
            meters[device] = _open_card(device, boards)
        elif device.kind == "tpu":
            meters[device] = "joulewire knows of no energy counter on a TPU"

    accounts = {meter for meter in meters.values() if isinstance(meter, Account)}
    samplers = [Sampler(account) for account in accounts]
    for sampler in samplers:
        sampler.start()
    deadline = time.monotonic() + _FIRST_READING_SECONDS
    while (now := time.monotonic()) < deadline and any(a.problem(now) for a in accounts):
        time.sleep(0.02)
    return Ledger(meters, cpu_model, model.accelerator_model(accelerator_watts), samplers)


def _open_card(device: Device, boards: dict[str, Account]) -> Account | str:
    try:
        meter = NvmlMeter(device.uuid)
        if meter.board_uuid in boards:
            meter.close()
        else:
            boards[meter.board_uuid] = Account(meter, MOST_CARD_WATTS)
    except MeterError as error:
        return str(error)
    return boards[meter.board_uuid]
