"""The commands `users`, `jobs` and `usage`."""

import csv
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import joulewire as jw
from joulewire._cli import main


@pytest.fixture
def command(server, monkeypatch, capsys):
    monkeypatch.setenv("JOULEWIRE_URL", server.url)

    def call(line, status=0, token=server.token):
        monkeypatch.setenv("JOULEWIRE_TOKEN", token)
        monkeypatch.setattr(sys, "argv", ["joulewire", *line.split()])
        with pytest.raises(SystemExit) as exited:
            main()
        printed = capsys.readouterr()
        assert exited.value.code == status, printed
        return printed

    return call


@pytest.fixture
def user(server, command, request):
    name = request.node.name[5:30]
    token = command(f"users add {name}").out.removesuffix("\n")
    with jw.Client(server.url, token=token) as client:
        yield name, client
    server.http.delete(f"/v1/users/{name}")


@pytest.fixture
def answering():
    """A server that gives one answer to everything."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps(mock.answer).encode()
            self.send_response(mock.status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()

        def answer(document, status=200):
            mock.answer, mock.status = document, status
            return f"--url http://127.0.0.1:{mock.server_port}"

        yield answer
        mock.shutdown()


def cells(table, first):
    (line,) = (each for each in table.splitlines() if each.startswith(first))
    return re.split(r"  +", line)[1:]


def test_a_user_is_added_limited_and_removed(command):
    added = command("users add carol --max-queued-jobs 3 --max-resident-bytes 8GiB")
    token = added.out.removesuffix("\n")
    assert "JOULEWIRE_TOKEN" in added.err
    assert token not in added.err
    assert "carol exists" in command("users add carol", 2).err
    assert cells(command("users list").out, "carol") == ["3", "8 GiB", "no limit"]
    assert command("users add carol --max-joules-per-day 2e3 --max-queued-jobs none").out == ""
    assert cells(command("users list").out, "carol") == ["no limit", "8 GiB", "2 kJ"]
    assert "administrator" in command("users list", 2, token).err
    command("jobs", 0, token)
    command("users remove carol")
    assert "token" in command("jobs", 2, token).err
    assert "carol" in command("users remove carol", 2).err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("users add a/b", "not a user name"),
        ("users remove ..", "not a user name"),
        ("users add dave --max-resident-bytes lots", "max_resident_bytes='lots'"),
        ("users add dave --max-queued-jobs 0", "greater than 0"),
        ("usage --json --csv", "not both"),
        ("usage --since 1/2/27", "write it like"),
        ("jobs --cancel nothing", "nothing"),
    ],
)
def test_mistakes_are_named(command, line, words):
    printed = command(line, 2)
    assert words in printed.err
    assert not printed.out


def test_jobs_are_listed_and_cancelled(command, user):
    name, client = user
    assert "client.submit" in command("jobs", 0, client.token).err
    job = client.submit(np.negative, np.array(1.0), executor="reference")
    job.result()
    owner, program, kind, _, status = cells(command("jobs").out, job.id)
    assert (owner, program[:7], kind, status) == (name, "sha256:", "submitted", "done")
    assert command(f"jobs --cancel {job.id}", 0, client.token).out == f"{job.id} cancelled\n"
    assert job.status() == "cancelled"
    failed = client.submit(lambda x, i: x[i], np.ones(2), np.array(2), executor="reference")
    with pytest.raises(IndexError):
        failed.result()
    assert "already failed" in command(f"jobs --cancel {failed.id}").out
    assert cells(command("jobs").out, failed.id)[-1] == "failed: computation_failed"


def test_usage_as_a_table_json_and_csv(command, user):
    name, client = user
    assert "Run a program" in command("usage", 0, client.token).err
    client.run("identity", np.ones(3), executor="reference")
    (row,) = client.usage(by="program")
    count, *figures, method = cells(command("usage").out, name)
    assert (count, method, [each[-1] for each in figures]) == ("1", row.method, ["J"] * 3)
    (as_json,) = json.loads(command("usage --by program --json", 0, client.token).out)["rows"]
    (as_csv,) = csv.DictReader(
        command("usage --by program --csv", 0, client.token).out.splitlines()
    )
    for printed in (as_json, as_csv):
        assert printed["key"] == "identity"
        assert float(printed["high_joules"]) == pytest.approx(row.high_joules)
    assert "Widen" in command("usage --until 2000-01-01").err


def test_a_servers_text_stays_text(command, answering):
    text, shown = "[red]a\x1b[2J\rb", r"[red]a\x1b[2J\rb"
    row = {"key": text, "jobs": 1, "joules": None, "low_joules": 0, "high_joules": None}
    url = answering({"rows": [row | {"method": "unavailable", "cost": 0.25}]})
    figures = ["1", "unknown", "0 J", "unknown", "unavailable", "0.25"]
    assert cells(command(f"usage {url}").out, shown) == figures
    assert json.loads(command(f"usage --json {url}").out)["rows"][0]["key"] == text
    url = answering({"code": "forbidden", "detail": text}, 403)
    assert command(f"jobs {url}", 2).err == f"error: {shown}\n"
    assert "users add" in command(f"users list {answering({'users': []})}").err
