"""The machine's one ledger, which turns a job's windows into the energy part of its report.

Call it from one thread. It never touches a meter, so it never waits for one.
"""

import time
from collections.abc import Callable, Mapping, Sequence

from msgspec import UNSET

from joulewire_protocol.reports import PAYLOAD_NANOJOULES_PER_BYTE
from joulewire_service.energy.attribution import Account, Occupancy
from joulewire_service.energy.model import Model, busy_cpu_seconds
from joulewire_service.energy.sampler import Sampler
from joulewire_service.messages.usage import (
    CPU,
    Component,
    Device,
    Energy,
    Metered,
    MeterStatus,
    Usage,
    Window,
)

MeteringScope = dict[Account, Occupancy]
_Shares = dict[Account, tuple[Occupancy, float]]


class Ledger:
    def __init__(
        self,
        meters: Mapping[Device, Account | str],
        cpu_model: Model,
        accelerator_model: Model,
        samplers: Sequence[Sampler] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`meters` gives each device's account, or the reason why it has none."""
        self._meters = meters
        self._cpu_model = cpu_model
        self._accelerator_model = accelerator_model
        self._samplers = samplers
        self._clock = clock
        self._accounts = {
            device: meter for device, meter in meters.items() if isinstance(meter, Account)
        }
        self._host = self._accounts.get(CPU)
        # Instances of one MIG board are several devices with one account.
        self._distinct = tuple(dict.fromkeys(self._accounts.values()))

    def begin(self, device: Device | None = None) -> MeteringScope:
        """Note that a job was handed to a worker. Every scope must be finished or abandoned.

        Until then the job is presumed to share each meter that it could be using. `device`, the
        only one that it can use besides the host, spares the jobs on other cards that doubt.
        """
        if not self._distinct:
            return {}
        now = self._clock()
        own = self._accounts.get(device) if device else None
        return {
            account: account.enter(now)
            for account in self._distinct
            if device is None or account is own or account is self._host
        }

    def finish(
        self, scope: MeteringScope, usage: Usage, payload_bytes: int, *, steady: bool = False
    ) -> Energy:
        """The report's `energy`. `steady` promises that the run drew even power throughout."""
        shares = self._release(scope, usage) if scope else {}
        notes: list[str] = []
        main = host = self._component(CPU, usage.run, shares, notes, steady)
        components = [host]
        joules, low, high = host.joules, host.low_joules, host.high_joules
        if usage.device.kind != "cpu":
            card = self._component(usage.device, usage.run, shares, notes, steady)
            components = [card, host]
            if card.joules is None or card.joules >= (host.joules or 0.0):
                main = card
            joules = _sum(card.joules, joules)
            low, high = _sum(card.low_joules, low), _sum(card.high_joules, high)
        compiling = usage.compile and self._component(CPU, usage.compile, shares, [], False)
        verifying = usage.verify and self._component(CPU, usage.verify, shares, [], False)
        return Energy(
            joules,
            low,
            high,
            main.method,
            compile_joules=(compiling and compiling.joules) or 0.0,
            verify_joules=(verifying and verifying.joules) or 0.0,
            payload_estimate_nanojoules=PAYLOAD_NANOJOULES_PER_BYTE * payload_bytes,
            components=components,
            notes=list(dict.fromkeys(notes)),
            overhead=[each for each in (compiling, verifying) if each] or UNSET,
        )

    def abandon(self, scope: MeteringScope) -> None:
        """Close a scope without charging anyone. Does nothing if it is already closed."""
        self._release(scope, None)

    def idle_watts(self, device: Device) -> dict[str, float]:
        """By source, the idle power of each live meter that a job on this device is charged by."""
        now = self._clock()
        return {
            account.meter.source: account.history.idle_watts
            for account in (self._accounts.get(device), self._host)
            if account and not account.problem(now)
        }

    def take_metered(self) -> list[Metered]:
        """What each meter counted since the last call; if out of service, only what is left."""
        now, counts = self._clock(), []
        for account in self._distinct:
            joules, low, high = account.take_metered()
            if high or not account.problem(now):
                names = tuple(each.name for each, own in self._accounts.items() if own is account)
                counts.append(Metered(names, joules, low, high))
        return counts

    def describe(self) -> list[MeterStatus]:
        """Each device's meter and model: whether it is in use, and if not, why."""
        now = self._clock()
        entries = []
        for device, meter in self._meters.items():
            problem = meter.problem(now) if isinstance(meter, Account) else meter
            detail = meter.meter.detail if isinstance(meter, Account) and not problem else problem
            source = {"cpu": "rapl", "gpu": "nvml"}.get(device.kind, device.kind)
            model = self._cpu_model if device.kind == "cpu" else self._accelerator_model
            entries.append(MeterStatus(source, device.name, not problem, detail))
            if problem:
                live = model.watts is not None
                entries.append(MeterStatus(model.source, device.name, live, model.detail))
        return entries

    def close(self) -> None:
        for sampler in self._samplers:
            sampler.stop()

    def _release(self, scope: MeteringScope, usage: Usage | None) -> _Shares:
        now = self._clock()
        shares = {}
        for account, occupancy in scope.items():
            # A worker keeps the host busy from first to last, but a card only while it runs.
            used = None
            if usage is None or account is self._host:
                used = (occupancy.start, now)
            elif account is self._accounts.get(usage.device):
                used = usage.run[:2]
            shares[account] = (occupancy, account.leave(occupancy, now, used))
        scope.clear()
        return shares

    def _component(
        self, device: Device, window: Window, shares: _Shares, notes: list[str], steady: bool
    ) -> Component:
        account = self._accounts.get(device)
        if account is not None and account in shares:
            occupancy, share = shares[account]
            if component := account.charge(occupancy, share, window, notes, steady):
                return component
            reason = account.problem(self._clock()) or account.last_loss or "it had just started"
            notes.append(f"{account.meter.source} missed this job: {reason}")
        if device is CPU:
            model, seconds = self._cpu_model, busy_cpu_seconds(window)
        else:
            model, seconds = self._accelerator_model, window.seconds
        notes.append(f"no {device.kind.upper()} energy counter was read: {model.detail}")
        return model.component(seconds)


def _sum(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second
