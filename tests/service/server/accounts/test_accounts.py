"""The accounts of a real server: all that is charged, and what survives."""

import csv
import io
import os
import random
import re
import signal
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

import joulewire as jw
from tests.support.servers import expect, serving, wait_until
from tests.support.teams import SLEEP, FakePackage, Member, member, usage

FULL = bool(os.environ.get("ENDURANCE"))


def all_joules(report):
    return report.energy.joules + report.energy.compile_joules + report.energy.verify_joules


def test_the_account_the_metrics_and_the_log_hold_every_attempt(server):
    def logged():
        return sum(map(float, re.findall(r"user=ann \S+ joules=(\S+)", server.log())))

    with member(server, "ann") as ann:
        ann.client.register("anns", jw.trace(lambda x, i: x[i] * 1.75, np.ones(3), np.array([0])))
        start = usage(ann.http)["ann"]
        assert start["jobs"] == 0 < start["joules"]
        report = ann.client.run("anns", np.ones(3), np.array([0]), executor="xla").report
        ran = usage(ann.http)["ann"]
        assert report.energy.compile_joules > 0
        assert ran["joules"] - start["joules"] == pytest.approx(all_joules(report))
        with pytest.raises(IndexError):
            ann.client.run("anns", np.ones(3), np.array([7]))
        failed = usage(ann.http)["ann"]
        ann.client.profile("anns", np.ones(3), np.array([0]), timeout=4)
        ann.client.run(np.negative, np.ones(2), executor="reference")
        total = usage(ann.http)["ann"]
        assert ran["joules"] < failed["joules"] < total["joules"]
        assert (total["jobs"], total["low_joules"] < total["joules"] < total["high_joules"]) == (
            4,
            True,
        )
        assert next(iter(usage(ann.http, by="program"))) == "anns"

        text = server.http.get("/metrics").text
        series = dict(re.findall(r'user_joules_total.*program="(.*?)",user="ann"\} (.*)', text))
        assert series.keys() == {"anns", "(unnamed)"}
        assert sum(map(float, series.values())) == pytest.approx(total["joules"])
        wait_until(lambda: logged() == pytest.approx(total["joules"], rel=1e-3), 30)
        table = ann.http.get("/v1/usage", headers={"accept": "text/csv"}).text
        as_text = {"key": "ann"} | {name: str(value) for name, value in total.items()}
        assert list(csv.DictReader(io.StringIO(table))) == [as_text]
        ann.client.unregister("anns")


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("by=user;--", "'user', 'program', 'device' or 'day'"),
        ("since=yesterday", "since='yesterday'"),
        ("since=20270101", "since='20270101'"),
        ("since=86400", "since='86400'"),
        ("since=2027-02-02&until=2027-02-01", "swap them"),
    ],
)
def test_a_bad_query_is_refused(server, query, words):
    expect(server.http.get(f"/v1/usage?{query}"), 400, "invalid_request", words)


@pytest.mark.slow
@pytest.mark.one_machine
def test_a_full_disk_fails_no_job_and_sigkill_loses_no_account(tmp_path):
    def on_disk():
        with closing(sqlite3.connect(tmp_path / "data/accounts.sqlite3")) as connection:
            return connection.execute("SELECT sum(jobs) FROM usage").fetchone()[0]

    with serving(tmp_path, fault="slow_jobs") as server, member(server, "ada") as ada:
        ada.http.put("/v1/programs/adas", json={"graph": SLEEP})
        assert usage(ada.http)["ada"]["jobs"] == 0
        process = psutil.Process(server.process.pid)
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))
        for _ in range(5):
            ada.client.run("adas", np.zeros(1), executor="reference")
        unsaved = ada.submit_sleep(0).json()["id"]
        wait_until(lambda: ada.status(unsaved) == "done")
        expect(server.http.put("/v1/users/bob"), 507, "storage_failed", "free some space")
        assert usage(ada.http)["ada"]["jobs"] == 6
        assert not on_disk()
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
        done, running, queued, cancelled = (
            ada.submit_sleep(s).json()["id"] for s in (0, 600, 0, 0)
        )
        ada.http.delete(f"/v1/jobs/{cancelled}")
        wait_until(lambda: on_disk() == 7)
        before = usage(ada.http)
        process.kill()
    with serving(tmp_path) as server, closing(Member(server, "ada", ada.token)) as ada:
        assert usage(ada.http) == before
        statuses = [ada.status(each) for each in (done, running, queued, cancelled)]
        assert statuses == ["failed", "failed", "failed", "cancelled"]
        expect(ada.http.get(f"/v1/jobs/{done}/result"), 410, "job_lost", "submit it again")
        assert ada.http.delete("/v1/programs/adas").is_success


class Colleague:
    """Runs mixed work on whichever server is up, and totals the reports that come back."""

    def __init__(self, name, token):
        self.name, self.token, self.draw = name, token, random.Random(name)
        self.reports, self.endings = [], Counter()  # when each came, and its joules

    def work(self, url, stopping):
        with jw.Client(url, token=self.token) as client:
            while not stopping.wait(self.draw.uniform(0, 0.3)):
                try:
                    self.endings[self.one(client)] += 1
                except (jw.ConnectError, jw.DeadlineError):
                    assert stopping.is_set()

    def one(self, client):
        kind = self.draw.choices(
            ["small", "large", "resident", "submit", "cancel", "fail", "verify", "profile"],
            [30, 10, 10, 10, 3, 5, 3, 0.1],
        )[0]
        size = 300 if kind == "large" else self.draw.choice([8, 16, 32])
        x = np.full((size, size), float(self.draw.randrange(9)))
        options = {"executor": self.draw.choice(["auto", "reference", "xla"])}
        if kind == "profile":
            client.profile("matmul", x, x)
        elif kind == "cancel":
            client.submit("matmul", x, x, **options).cancel()
        elif kind == "fail":
            with pytest.raises(IndexError):
                client.run(lambda x, i: x[i], x, np.array([size]), **options)
        else:
            if kind == "submit":
                result = client.submit(lambda x: x @ x, x, **options).result(20)
            elif kind == "resident":
                result = client.run("matmul", tensor := client.put(x), x, **options)
                tensor.delete()
            else:
                result = client.run(lambda x: x @ x, x, verify=kind == "verify", **options)
            assert (result.report.user, result.value.tolist()) == (self.name, (x @ x).tolist())
            self.reports.append((time.monotonic(), all_joules(result.report)))
        return kind


@pytest.mark.slow
@pytest.mark.one_machine
@pytest.mark.timeout(1500)
def test_twelve_users_add_up_to_the_meter_across_a_killed_worker_and_a_restart(tmp_path):
    """The meter is read when each server first answers, and when it is stopped."""
    quarter_seconds, team, metered, booked_at_start = (150 if FULL else 6), [], 0.0, 0.0

    def booked(server):
        return sum(row["joules"] for row in usage(server.http).values())

    with FakePackage(tmp_path / "powercap") as meter:
        for killed in (True, False):
            with (
                serving(tmp_path, meter.flag, "--profile-seconds=1", workers=2) as server,
                ThreadPoolExecutor(12) as pool,
            ):
                if not team:
                    booked_at_start = booked(server)
                    added = [server.http.put(f"/v1/users/user{n}").json() for n in range(12)]
                    team = [Colleague(each["name"], each["token"]) for each in added]
                start, stopping = meter.joules, threading.Event()
                try:
                    working = [pool.submit(each.work, server.url, stopping) for each in team]
                    time.sleep(quarter_seconds)
                    worker = wait_until(lambda: [w for w in server.info()["workers"] if w["busy"]])[
                        0
                    ]
                    os.kill(worker["pid"], signal.SIGKILL)
                    time.sleep(quarter_seconds)
                    if killed:
                        # Under load. A query writes the accounts, which spares a slow machine.
                        safe_until = time.monotonic() - FULL
                        if not FULL:
                            usage(server.http)
                        stopping.set()
                        server.process.kill()
                        metered += meter.joules - start
                finally:
                    stopping.set()
                for each in working:
                    each.result()
                if killed:
                    for each in team:
                        each.reports = [
                            (at, joules) for at, joules in each.reports if at < safe_until
                        ]
                else:
                    rows, metered = usage(server.http), metered + meter.joules - start
                assert "Traceback" not in server.log()
    total = sum(row["joules"] for row in rows.values()) - booked_at_start
    print(
        f"booked {total:.0f} J of {metered:.0f} J;",
        rows["(idle)"],
        sum((c.endings for c in team), Counter()),
    )
    # A short run's figure is blurred by the readings at its four edges.
    assert total == pytest.approx(metered, rel=0.01 if FULL else 0.1)
    for each in team:
        assert rows[each.name]["joules"] >= sum(joules for _, joules in each.reports) > 0
        assert rows[each.name]["method"] in ("attributed", "modelled")
