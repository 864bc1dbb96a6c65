"""What the accounts cost: for each call, and for a query over a busy year."""

import asyncio
import random
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from benchmarks.measuring import Table
from joulewire_protocol.accounts import UsageQuery
from joulewire_service import settings
from joulewire_service.messages.usage import Component, Device, Energy, Metered
from joulewire_service.server.accounts import usage_table
from joulewire_service.server.accounts.accounts import Accounts, utc_today
from joulewire_service.server.accounts.usage_table import Key, Total
from joulewire_service.server.byte_budget import ByteBudget
from joulewire_service.server.context import RequestContext
from joulewire_service.server.stores.database import Database
from joulewire_service.server.stores.users import User

USERS, PROGRAMS, CALLS = 50, 20, 100_000


def write_a_year(connection):
    """Each day has a million calls, from 50 users with 20 programs each, half of them new."""
    draw, calls = random.Random(0), 10**6 // (USERS * PROGRAMS)
    for age in range(365, -1, -1):
        day = utc_today() - timedelta(age)
        for user in range(USERS):
            for number in range(PROGRAMS):
                program = f"model{number}" if number % 2 else f"sha256:{draw.getrandbits(256):064x}"
                keys = [Key(str(day), f"user{user}", program, each) for each in ("card", "cpu")]
                usage_table.add(connection, [(key, Total(calls, draw.random())) for key in keys])
        if age % 10 == 0:
            usage_table.roll_up(connection, day)


async def measure(folder):
    database = Database(folder / "accounts.sqlite3", usage_table.SCHEMA, "wal")
    await database.run(write_a_year)
    accounts, admin = Accounts(chosen := settings.load(), database), User("admin")
    accounts.count_meters("node", [Metered(("card", "cpu"), 1, 1, 1)])
    context, card = RequestContext(chosen, ByteBudget(1), admin), Device("gpu", "card")
    parts = [Component(source, "attributed", 1.0, 0.5, 2.0) for source in ("nvml", "rapl")]
    energy, start = Energy(2, 1, 4, "attributed", 0, 0, 0, parts, []), time.monotonic()
    for _ in range(CALLS):
        accounts.check_energy(admin)
        accounts.charge(context, "node", card, energy, jobs=1, start=start)
    rows = [["charging a call to two meters", f"{(time.monotonic() - start) / CALLS * 1e6:.1f} us"]]
    for by in ("user", "program", "device", "day"):
        start = time.monotonic()
        await accounts.usage(admin, UsageQuery(by=by))
        rows.append([f"the year by {by}", f"{time.monotonic() - start:.2f} s"])
    database.close()
    return [*rows, ["the file", f"{database.path.stat().st_size / 1e6:.0f} MB"]]


def accounts():
    with tempfile.TemporaryDirectory() as folder:
        rows = asyncio.run(measure(Path(folder)))
    return Table("The accounts, over a year of a million calls a day", ["", "cost"], rows, [])
