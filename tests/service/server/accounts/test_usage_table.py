"""The table of usage, and the accounts that write it."""

import asyncio
import random
import sqlite3
from collections import Counter
from datetime import date, timedelta

import pytest

from joulewire_protocol.accounts import UsageQuery, UserLimits
from joulewire_protocol.errors import QuotaError, StorageError
from joulewire_service import settings
from joulewire_service.messages.usage import CPU, Component, Device, Energy, Metered
from joulewire_service.server import metrics
from joulewire_service.server.accounts import accounts, usage_table
from joulewire_service.server.accounts.power import Draw, PowerHistory
from joulewire_service.server.accounts.usage_table import OTHER, Key, Total
from joulewire_service.server.byte_budget import ByteBudget
from joulewire_service.server.context import RequestContext
from joulewire_service.server.stores.database import Database
from joulewire_service.server.stores.users import User

TODAY, ADMIN, CARD = date(2027, 3, 1), User("admin"), Device("gpu", "card")


def test_rolling_up_bounds_each_day_and_changes_no_total():
    draw, connection = random.Random(0), sqlite3.connect(":memory:")
    connection.execute(usage_table.SCHEMA)
    days = [str(TODAY - timedelta(age)) for age in (0, 1, 400, 401)]
    for day in days:
        digests = [f"sha256:{number}" for number in range(3000)]
        named = [("heavy", name, 1) for name in ("a", "b")]
        for user, program, scale in [
            *named,
            *(("heavy", d, 99) for d in digests),
            ("light", "sha256:l", 1),
        ]:
            for device in ("cpu", "card"):
                joules = draw.randint(1, 99) * scale
                total = Total(1, joules, joules / 2, joules * 2, draw.randrange(3))
                usage_table.add(connection, [(Key(day, user, program, device), total)])

    def totals(by):
        return usage_table.select(connection, UsageQuery(by=by), {}, user="", others=True)

    before = {by: totals(by) for by in ("user", "device", "day", "program")}
    usage_table.roll_up(connection, TODAY)
    kept = Counter(
        day for (day,) in connection.execute("SELECT day FROM usage WHERE program != ?", [OTHER])
    )
    assert [kept[day] for day in days] == [5000, 500, 500, 50]
    programs, after = before.pop("program"), totals("program")
    assert all(after[name] == programs[name] for name in ("a", "b", "sha256:l"))
    assert {by: totals(by) for by in before} == before


def part(method, joules):
    return Component("", method, joules, joules and joules / 2, joules and joules * 2)


def charge(book, user, *parts, overhead=(), program="f"):
    context = RequestContext(settings.load(), ByteBudget(1), user)
    context.program = program
    energy = Energy(0, 0, 0, "modelled", 0, 0, 0, list(parts), [], list(overhead))
    book.charge(context, "node", CARD if len(parts) > 1 else CPU, energy, jobs=1, start=1e99)


def open_book(folder, **flags):
    database = Database(folder / "accounts.sqlite3", usage_table.SCHEMA, "wal")
    return accounts.Accounts(settings.load(**flags), database)


async def rows(book, user=ADMIN, **query):
    found = await book.usage(user, UsageQuery(**query))
    return {row.key: tuple(row.model_dump(exclude_unset=True).values())[1:] for row in found}


def test_totals_keep_bounds_and_the_weakest_method_and_idle_is_the_rest(tmp_path):
    async def main():
        book, ada, bob = open_book(tmp_path), User("ada"), User("bob")
        book.count_meters("node", [Metered(("card",), 1000, 950, 1050)])
        host = part("modelled", 8)
        charge(book, ada, part("measured", 100), host, overhead=[part("modelled", 2)])
        charge(book, bob, part("attributed", 20), host)
        idle = {"(idle)": (0, 880, 710, 990, "attributed")}
        by_user = {"ada": (1, 110, 55, 220, "modelled"), "bob": (1, 28, 14, 56, "modelled")}
        assert await rows(book) == by_user | idle
        by_device = {"card": (2, 120, 60, 240, "attributed"), "cpu": (0, 18, 9, 36, "modelled")}
        assert await rows(book, by="device") == by_device | idle
        assert await rows(book, bob, by="program") == {"f": by_user["bob"]}
        charge(book, bob, part("unavailable", None), host)
        assert await rows(book, bob) == {"bob": (2, None, 18, None, "unavailable")}
        priced = open_book(tmp_path, grams_per_kwh=360_000, price_per_kwh=0)
        assert (await rows(priced, ada))["ada"][-2:] == pytest.approx((11, 0))

    asyncio.run(main())


def test_a_daily_limit_outlives_a_restart_and_lifts_at_midnight(tmp_path, monkeypatch):
    async def main():
        monkeypatch.setattr(accounts, "utc_today", lambda: TODAY)
        book, ada = open_book(tmp_path), User("ada", UserLimits(max_joules_per_day=10))
        async with book.recording():
            charge(book, ada, part("modelled", 9))
            book.check_energy(ada)
            charge(book, ada, part("modelled", 1))
        book = open_book(tmp_path)
        with pytest.raises(QuotaError, match="ada has used 10"):
            book.check_energy(ada)
        monkeypatch.setattr(accounts, "utc_today", lambda: TODAY + timedelta(1))
        book.collect()
        book.check_energy(ada)
        charge(book, ada, part("modelled", 3))
        assert list(await rows(book, by="day")) == ["2027-03-01", "2027-03-02"]
        assert (await rows(book, since="2027-03-02"))["ada"][1] == 3
        assert (await rows(book, since=TODAY, until=TODAY))["ada"][1] == 10

    asyncio.run(main())


def test_a_damaged_or_newer_file_is_named_and_what_waited_is_written_once_it_is_gone(tmp_path):
    async def main():
        (path := tmp_path / "accounts.sqlite3").write_bytes(b"no database" * 100)
        book = open_book(tmp_path)
        charge(book, User("ada"), part("modelled", 9))
        with pytest.raises(StorageError, match=r"accounts\.sqlite3.*restore it from a backup"):
            await rows(book)
        path.unlink()
        sqlite3.connect(path).execute("PRAGMA user_version = 2").connection.close()
        with pytest.raises(StorageError, match="format 2; upgrade"):
            await rows(book)
        path.unlink()
        assert await rows(book) == await rows(open_book(tmp_path)) != {}

    asyncio.run(main())


def test_the_metrics_labels_are_bounded_and_lose_no_joule(monkeypatch):
    def series():
        samples = metrics.USER_JOULES.collect()[0].samples
        return [each.value for each in samples if each.name.endswith("total")]

    monkeypatch.setattr(metrics, "_users", set())
    monkeypatch.setattr(metrics, "_pairs", set())
    before = series()
    for number in range(5000):
        metrics.count_joules(f"user{number % 500}", f"program{number}", "cpu", "modelled", 1)
    assert len(series()) - len(before) <= 1024 + 257
    assert sum(series()) - sum(before) == pytest.approx(5000)


def test_power_spreads_a_long_job_over_its_time_and_keeps_an_hour():
    history = PowerHistory()
    start = history._origin
    for second in range(9000):
        history.add(Draw(start + second, start + second + 1, 30), metered=True)
    history.add(Draw(start + 8980, start + 8992.5, 50), metered=False)
    points = history.points(start + 9000, [Draw(start + 8995, start + 9000, 10)], modelled=False)
    assert [point.metered_watts for point in points] == [30] * 720
    assert [point.modelled_watts for point in points[-5:]] == pytest.approx(
        [0, 4, 4, 2, 2], abs=1e-6
    )
