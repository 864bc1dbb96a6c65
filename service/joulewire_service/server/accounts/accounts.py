"""Charges each attempt to its user, and books what the meters counted beyond that as idle.

A charge only adds to a total in memory. The totals go to the disk twice a second, with the meters'
counts in the same transaction, so the users and the idle row add up to the meters at any restart.
"""

import asyncio
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, date, datetime

from joulewire_protocol.accounts import IDLE, UsageQuery, UsageRow
from joulewire_protocol.errors import QuotaError, StorageError
from joulewire_protocol.reports import Method
from joulewire_protocol.units import format_joules
from joulewire_service.energy import Ledger, model
from joulewire_service.messages.usage import CPU, Component, Device, Energy, Metered
from joulewire_service.pool.local import LocalWorker
from joulewire_service.server import metrics
from joulewire_service.server.accounts import usage_table
from joulewire_service.server.accounts.power import Draw, Point, PowerHistory
from joulewire_service.server.accounts.usage_table import METHODS, OTHER, UNNAMED, Key, Total
from joulewire_service.server.context import RequestContext
from joulewire_service.server.stores.database import Database
from joulewire_service.server.stores.users import User
from joulewire_service.settings import Settings

log = logging.getLogger(__name__)
_WRITE_SECONDS = 0.5
_ROLL_UP_SECONDS = 60
_MAX_UNWRITTEN_ROWS = 20_000
_JOULES_PER_KWH = 3.6e6
_LOST_CARD_WATTS = 350.0  # without --accelerator-watts; twice this is an H100's limit
_ATTRIBUTED = METHODS.index("attributed")


def utc_today() -> date:
    return datetime.now(UTC).date()


class Accounts:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings, self._database = settings, database
        self._cpu_model = model.cpu_model(settings.cpu_watts)
        self._ledger: Ledger | None = None  # this machine's, if the workers are here
        self._today, self._collected, self._roll_up_due = utc_today(), time.monotonic(), 0.0
        # Since the last collection: by user, program, device and method; and what no job explains.
        self._charged: defaultdict[tuple[str, str, str, Method], Total] = defaultdict(Total)
        self._idle: Total | None = None
        self._short_modelled_joules = 0.0
        self._unwritten: dict[Key, Total] = {}
        self._writing, self._failing = asyncio.Lock(), False
        self._metered_devices: dict[str, set[str]] = {}  # by node
        self._counted_at: dict[str, float] = {}  # by node
        self._power = PowerHistory()
        self._joules_today: defaultdict[str, float] = defaultdict(float)
        with suppress(StorageError):  # the first write reports it
            spent = "SELECT user, sum(joules) FROM usage WHERE day = ? GROUP BY user"
            rows = database.read_at_start(spent, str(self._today))
            self._joules_today.update((user, joules) for user, joules in rows)

    def charge(
        self,
        context: RequestContext,
        node: str,
        device: Device,
        energy: Energy,
        *,
        jobs: int,
        start: float,
    ) -> None:
        """`start` is when the attempt began. A job counts on the device that it ran on."""
        user, program = context.user.name, context.program or UNNAMED
        metered, host = self._metered_devices.get(node, ()), energy.components[-1]
        name, spent, modelled = device.name, 0.0, 0.0
        for part in (*energy.components, *(energy.overhead or ())):
            if part is host:
                name = CPU.name
            total = self._charged[user, program, name, part.method]
            total.jobs += jobs
            jobs = 0
            if (joules := part.joules) is None:
                continue
            low, high = part.low_joules or 0.0, part.high_joules or joules
            total.joules += joules
            total.low_joules += low
            total.high_joules += high
            spent += joules
            if part.method != "modelled" or name in metered:
                self._add_idle(-joules, -high, -low)
            else:
                modelled += joules
        self._joules_today[user] += spent
        context.joules += spent
        if start >= self._collected:
            self._short_modelled_joules += modelled
        elif modelled:
            self._power.add(Draw(start, time.monotonic(), modelled), metered=False)

    def presumed(self, device: Device, seconds: float) -> Energy:
        """For an attempt whose node was lost with its figures. It may have stopped at any time."""
        watts = self._settings.accelerator_watts or _LOST_CARD_WATTS
        models = [model.accelerator_model(watts)] * (device.kind != "cpu") + [self._cpu_model]
        parts: list[Component] = [each.component(seconds) for each in models]
        for part in parts:
            part.low_joules = 0.0
        joules = sum(part.joules or 0.0 for part in parts)
        return Energy(joules, 0.0, model.UNCERTAINTY * joules, "modelled", 0.0, 0.0, 0.0, parts, [])

    def count_meters(self, node: str, counts: Sequence[Metered]) -> None:
        now = time.monotonic()
        self._metered_devices[node] = {name for count in counts for name in count.devices}
        for count in counts:
            self._add_idle(count.joules, count.low_joules, count.high_joules)
            metrics.child(metrics.METERED_JOULES, count.devices[0]).inc(count.joules)
            if node in self._counted_at:  # the first count goes back to before our start
                self._power.add(Draw(self._counted_at[node], now, count.joules), metered=True)
        self._counted_at[node] = now

    def check_energy(self, user: User) -> None:
        limit = user.limits.max_joules_per_day
        if limit is not None and (spent := self._joules_today[user.name]) >= limit:
            seconds = 86400 - int(time.time()) % 86400
            raise QuotaError(
                f"{user.name} has used {format_joules(spent)} today, and the limit is "
                f"max_joules_per_day={limit:g}; it lifts at 00:00 UTC, in {seconds // 3600} h "
                f"{seconds % 3600 // 60} min, or when the administrator raises it",
                retry_seconds=seconds,
            )

    async def usage(self, user: User, query: UsageQuery) -> list[UsageRow]:
        """A user's own. The administrator gets everyone's, and the idle row."""

        def select(connection: sqlite3.Connection) -> tuple[dict[str, Total], dict[str, Total]]:
            if not user.is_admin:
                return usage_table.select(connection, query, rest, user=user.name, others=False), {}
            by_user = query.model_copy(update={"by": "user"})
            return (
                usage_table.select(connection, query, rest, user=IDLE, others=True),
                usage_table.select(connection, by_user, rest, user=IDLE, others=False),
            )

        async with self._writing:
            await self._write()
            rest, self._unwritten = self._unwritten, {}
            try:
                totals, idle = await self._database.run(select)
            finally:
                self._hold(rest.items())
        order = sorted(totals, key=None if query.by == "day" else lambda key: -totals[key].joules)
        rows = [(key, totals[key]) for key in order]
        return [self._row(key, total) for key, total in (*rows, *idle.items())]

    def power(self, workers: Iterable[tuple[str, Device, float | None]]) -> list[Point]:
        """Given each worker's node and device, and its job's start if it has one.

        Until a job on a device without a meter ends, it is taken to keep one processor busy.
        """
        self.collect()
        now, running, modelled = time.monotonic(), [], False
        for node, device, start in workers:
            watts = {device.name: self._settings.accelerator_watts, CPU.name: self._cpu_model.watts}
            for name in watts.keys() - self._metered_devices.get(node, ()):
                modelled = True
                if start is not None:
                    running.append(Draw(start, now, (now - start) * (watts[name] or 0.0)))
        return self._power.points(now, running, modelled=modelled)

    def collect(self) -> None:
        """Brings the metrics, and the rows that are to be written, up to now."""
        if self._ledger:
            self.count_meters(LocalWorker.node, self._ledger.take_metered())
        day, now = str(self._today), time.monotonic()
        charged, self._charged = self._charged, defaultdict(Total)
        for (user, program, device, method), total in charged.items():
            total.weakness = METHODS.index(method)
            self._hold([(Key(day, user, program, device), total)])
            if method != "unavailable":
                named = program if usage_table.is_named(program) else UNNAMED
                metrics.count_joules(user, named, device, method, total.joules)
        if self._idle:
            self._hold([(Key(day, IDLE, IDLE, IDLE), self._idle)])
        self._power.add(Draw(self._collected, now, self._short_modelled_joules), metered=False)
        self._idle, self._short_modelled_joules, self._collected = None, 0.0, now
        if (today := utc_today()) != self._today:
            self._today = today
            self._joules_today.clear()

    def read_meters_of(self, ledger: Ledger) -> None:
        self._ledger, self._power = ledger, PowerHistory()  # which starts when the meters do
        self.collect()

    @asynccontextmanager
    async def recording(self) -> AsyncIterator[None]:
        stopping = asyncio.Event()  # a cancelled write could be made twice

        async def record() -> None:
            stopped = False
            while not stopped:
                with suppress(TimeoutError):
                    stopped = await asyncio.wait_for(stopping.wait(), _WRITE_SECONDS)
                async with self._writing:
                    await self._write()

        recorder = asyncio.create_task(record())
        try:
            yield
        finally:
            stopping.set()
            await recorder

    async def _write(self) -> None:
        """What cannot be written stays in memory, to be tried again."""
        self.collect()
        if not self._unwritten:
            return
        rows, self._unwritten, today = self._unwritten, {}, self._today
        if rolling := self._collected >= self._roll_up_due:
            self._roll_up_due = self._collected + _ROLL_UP_SECONDS

        def write(connection: sqlite3.Connection) -> None:
            usage_table.add(connection, rows.items())
            if rolling:
                usage_table.roll_up(connection, today)

        try:
            await self._database.run(write)
        except StorageError as error:
            self._hold(rows.items())
            if not self._failing:
                log.warning("usage is kept in memory for now: %s", error)
            self._failing = True
        else:
            if self._failing:
                log.warning("usage is being written again, and none was lost")
            self._failing = False

    def _hold(self, rows: Iterable[tuple[Key, Total]]) -> None:
        for key, total in rows:
            if len(self._unwritten) >= _MAX_UNWRITTEN_ROWS and key not in self._unwritten:
                key = key._replace(program=OTHER)
            self._unwritten.setdefault(key, Total()).add(total)

    def _add_idle(self, joules: float, low_joules: float, high_joules: float) -> None:
        idle = self._idle = self._idle or Total(weakness=_ATTRIBUTED)
        idle.joules += joules
        idle.low_joules += low_joules
        idle.high_joules += high_joules

    def _row(self, key: str, total: Total) -> UsageRow:
        # Idle energy is a difference, which is below 0 while a job's last moment is not yet read.
        method, joules = METHODS[total.weakness], max(total.joules, 0.0)
        known = method != "unavailable"
        rates = {"grams_co2": self._settings.grams_per_kwh, "cost": self._settings.price_per_kwh}
        return UsageRow(
            key=key,
            jobs=total.jobs,
            joules=joules if known else None,
            low_joules=min(max(total.low_joules, 0.0), joules),
            high_joules=max(total.high_joules, joules) if known else None,
            method=method,
            **{
                name: joules / _JOULES_PER_KWH * rate if known else None
                for name, rate in rates.items()
                if rate is not None
            },
        )
