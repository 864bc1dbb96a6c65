"""A server's users, and a fake energy counter for it to read."""

import threading
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

import joulewire as jw

# Under the fault `slow_jobs`, the reference sleeps for this graph's input.
SLEEP = {"version": 1, "inputs": [{}], "nodes": [{"op": "asinh", "inputs": [0]}], "outputs": [1]}


class Member:
    def __init__(self, server, name, token):
        self.name, self.token = name, token
        headers = {"authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=server.url, headers=headers, timeout=120)
        self.client = jw.Client(server.url, token=token)

    def submit_sleep(self, seconds, **query):
        body = {"graph": SLEEP, "inputs": [[float(seconds)]]}
        return self.http.post("/v1/jobs", params={"executor": "reference", **query}, json=body)

    def status(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}").json()["status"]

    def close(self):
        self.http.close()
        self.client.close()


@contextmanager
def member(server, name, **limits):
    """A new user, who is removed at the end if the server still runs."""
    added = Member(server, name, server.http.put(f"/v1/users/{name}", json=limits).json()["token"])
    try:
        yield added
    finally:
        added.close()
        with suppress(httpx.TransportError):
            server.http.delete(f"/v1/users/{name}")


def usage(http, **query):
    return {row.pop("key"): row for row in http.get("/v1/usage", params=query).json()["rows"]}


class FakePackage:
    """A RAPL package that draws `idle_watts`, and `busy_watts` for each busy processor."""

    def __init__(self, powercap_dir, idle_watts=20, busy_watts=15):
        self._idle_watts, self._busy_watts = idle_watts, busy_watts
        self.flag, self.joules = f"--powercap-dir={powercap_dir}", 0.0
        self._zone = powercap_dir / "intel-rapl:0"
        self._zone.mkdir(parents=True)
        (self._zone / "name").write_text("package-0\n")
        (self._zone / "max_energy_range_uj").write_text(f"{2**38}\n")
        (self._zone / "energy_uj").write_text("0\n")
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._count)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        self._thread.join()

    def _count(self):
        def reading():
            busy_seconds = (times := psutil.cpu_times()).user + times.system
            return self._idle_watts * time.monotonic() + self._busy_watts * busy_seconds

        start = reading()
        while not self._stopping.wait(0.02):
            self.joules = reading() - start
            (self._zone / "next").write_text(f"{round(self.joules * 1e6)}\n")
            (self._zone / "next").replace(self._zone / "energy_uj")
