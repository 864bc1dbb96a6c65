"""Real Ray clusters whose nodes, and heads, come and go."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import joulewire as jw
from tests.support.arrays import assert_identical
from tests.support.cards import cards_of, fake_driver
from tests.support.cluster import new_cluster
from tests.support.servers import endless, expect, serving, wait_until
from tests.support.teams import FakePackage, usage

pytestmark = [pytest.mark.ray, pytest.mark.timeout(600)]
LARGE = np.arange(100_000.0)


def name_of(server, node):
    def find():
        names = {worker["node"] for worker in server.info()["workers"]}
        return next((name for name in names if name.endswith(node.node_id[:8])), None)

    return wait_until(find)


def expect_outage(server, words):
    wait_until(lambda: words in server.http.get("/health/ready").text)
    expect(server.http.get("/health/ready"), 503, "busy", words)
    expect(server.http.post("/v1/execute?program=identity", json=1), 503, "busy", words)
    assert server.http.get("/health/live").status_code == 200


def test_500_jobs_are_right_while_one_node_dies_and_another_joins(tmp_path):
    weights = LARGE[::-1].copy()
    program = jw.trace(lambda held, step: (held * step + weights)[::5], LARGE, np.array(0.0))

    def run(step):
        result = client.run(program, tensor, np.array(float(step)))
        assert_identical(result.value, (LARGE * step + weights)[::5])
        return result.report

    with new_cluster() as cluster:
        cluster.start()
        doomed, survivor = cluster.add_node(), cluster.add_node()
        with (
            FakePackage(tmp_path / "powercap") as meter,
            serving(tmp_path, meter.flag, workers=2, cluster=cluster) as server,
            server.client() as client,
            ThreadPoolExecutor(8) as pool,
        ):
            workers = server.wait_for(workers=4)["workers"]
            names = [name_of(server, doomed), name_of(server, survivor)]
            stuck, elsewhere = ([w for w in workers if w["node"] == name] for name in names)

            # The tensor is made on the node that will die: the others are held up meanwhile.
            for worker in elsewhere:
                os.kill(worker["pid"], signal.SIGSTOP)
            attempts = [pool.submit(client.run, "identity", LARGE, keep=True) for _ in range(3)]
            made = wait_until(lambda: next((each for each in attempts if each.done()), None))
            for worker in elsewhere:
                os.kill(worker["pid"], signal.SIGCONT)
            assert made.result().report.node == names[0]
            tensor = made.result().value
            before = list(pool.map(run, range(250)))

            # One of its workers is sure to be in the middle of a job, and the other may be idle.
            os.kill(stuck[0]["pid"], signal.SIGSTOP)
            during = [pool.submit(run, step) for step in range(250, 400)]
            wait_until(lambda: sum(each.done() for each in during) > 50)
            cluster.kill(doomed)
            names.append(name_of(server, cluster.add_node()))
            during = [each.result() for each in during]
            after = list(pool.map(run, range(400, 500)))
            rows, metered = usage(server.http), server.metric('metered_joules_total{device="cpu"}')
            lost = server.metric('attempts_total{ending="failed",task="run"}')

    assert len(set(names)) == 3
    assert {report.node for report in before} == {names[0], names[1]}
    assert {report.node for report in after} == {names[1], names[2]}
    retried = [report for report in before + during + after if report.attempts > 1]
    assert 1 <= len(retried) <= 8  # each of its two workers may have had a group of calls
    assert all(report.attempts == 2 and report.node != names[0] for report in retried)
    assert all(report.energy.joules > 0 for report in before + during + after)
    assert (rows["admin"]["jobs"], rows["admin"]["method"], lost) == (503, "modelled", len(retried))
    assert rows["admin"]["joules"] > sum(report.energy.joules for report in before + during + after)
    assert rows["admin"]["joules"] + rows["(idle)"]["joules"] == pytest.approx(metered, rel=0.2)


def test_a_job_moves_on_when_ray_alone_dies_on_its_node(tmp_path):
    """The node's workers then end one by one, and an idle one must not get the second attempt."""

    def busy_workers():
        return [worker for worker in server.info()["workers"] if worker["busy"]]

    with new_cluster() as cluster:
        cluster.start()
        nodes = [cluster.add_node(), cluster.add_node()]
        with (
            serving(tmp_path, workers=2, cluster=cluster) as server,
            server.client() as client,
            ThreadPoolExecutor() as pool,
        ):
            server.wait_for(workers=4)
            names = [name_of(server, node) for node in nodes]
            client.register("endless", jw.trace(endless, np.array(1.0)))
            job = pool.submit(client.run, "endless", np.array(1.0), timeout=120)
            (first,) = wait_until(busy_workers)
            # Its neighbour is made the worker used last, which the scheduler prefers.
            others = [w["pid"] for w in server.info()["workers"] if w["node"] != first["node"]]
            (neighbour,) = {w["pid"] for w in server.info()["workers"]} - {first["pid"], *others}
            for pid in (neighbour, *others):
                os.kill(pid, signal.SIGSTOP)
            brief = [pool.submit(client.run, "endless", np.array(-1.0)) for _ in range(3)]
            server.wait_for(busy=4)
            for count, pid in enumerate((*others, neighbour)):
                os.kill(pid, signal.SIGCONT)
                server.wait_for(busy=3 - count)
            assert [each.result().value for each in brief] == [-1] * 3

            raylet = nodes[names.index(first["node"])].all_processes["raylet"][0].process
            raylet.kill()
            raylet.wait()
            (second,) = wait_until(lambda: [w for w in busy_workers() if w["pid"] != first["pid"]])
            os.kill(second["pid"], signal.SIGKILL)
            with pytest.raises(jw.WorkerLostError, match="second attempt"):
                job.result()
            assert second["node"] != first["node"]


def test_the_server_outlasts_its_nodes_and_its_head(tmp_path):
    with (
        new_cluster() as cluster,
        serving(tmp_path, cluster=cluster) as server,
        server.client() as client,
    ):
        expect_outage(server, "no connection to Ray")
        cluster.start()
        expect_outage(server, "no worker node")
        node = cluster.add_node()
        wait_until(server.is_ready)
        tensor = client.put(LARGE)
        client.register("negate", jw.trace(np.negative, LARGE))
        assert_identical(client.run("negate", tensor).value, -LARGE)

        cluster.kill(node)
        expect_outage(server, "worker")
        cluster.kill(cluster.head)
        expect_outage(server, "no connection to Ray")
        cluster.start()
        name = name_of(server, cluster.add_node())
        result = client.run("negate", tensor)
        assert_identical(result.value, -LARGE)
        assert result.report.node == name


def test_a_node_has_its_own_cards_limits_and_ledger(tmp_path, monkeypatch):
    own = {
        "LD_LIBRARY_PATH": fake_driver(tmp_path, 2),
        "CUDA_VISIBLE_DEVICES": "4,1",
        "JOULEWIRE_MEMORY_BYTES": "32MiB",
        "JOULEWIRE_CPU_WATTS": "123",
        "JOULEWIRE_DATA_DIR": str(tmp_path / "node"),
        "JOULEWIRE_TOKEN": "left-in-the-shell-of-the-node",
        "SPT_NOENV": "1",  # or Ray's name for a process overwrites what /proc shows of these
    }
    flags = ["--memory-bytes=1GiB", "--cpu-watts=7", "--max-rank=3"]
    with new_cluster() as cluster:
        cluster.start()
        with monkeypatch.context() as patch:
            for name, value in own.items():
                patch.setenv(name, value)
            cluster.add_node(num_gpus=2)
        with (
            serving(tmp_path, *flags, workers=2, cluster=cluster) as server,
            server.client() as client,
        ):
            workers = server.wait_for(workers=2)["workers"]
            assert cards_of(workers) == ["1", "4"]
            environment = psutil.Process(workers[0]["pid"]).environ()
            assert "hugetlb" in environment["GLIBC_TUNABLES"]
            assert "JOULEWIRE_TOKEN" not in environment

            report = client.run(lambda x: np.sort(np.sin(x)).cumsum(), LARGE, executor="xla").report
            assert "123 W" in report.energy.notes[0]
            assert "123 W" in server.info()["meters"][-1]["detail"]
            assert (tmp_path / "node/compiled").is_dir()
            with pytest.raises(jw.LimitError, match=f"memory_bytes={2**25}"):
                client.run(lambda x: np.outer(x, x), np.ones(3000))
            with pytest.raises(jw.LimitError, match="max_rank=3"):
                client.run("identity", np.ones((1, 1, 1, 1)))
