"""Users on a real server: who may do what, their limits, and their jobs."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import joulewire as jw
from joulewire_protocol.codecs import bundle
from joulewire_service.server.http import app
from tests.support.arrays import assert_identical
from tests.support.servers import endless, expect, serving, wait_until
from tests.support.teams import SLEEP, member, usage

BUNDLE = {"content-type": "application/vnd.joulewire.bundle", "accept": "application/json"}
ONE = {"inputs": [[1.0]]}
OIP = {"inputs": [{"name": "input_0", "datatype": "FP64", "shape": [1], "data": [0.0]}]}
OPEN, ALL, OWNER, ADMIN = "open", "all", "owner", "admin"
# Who may call each route on ada's things; with OWNER, the status that another user gets.
ACCESS = {
    **dict.fromkeys(["GET /health/live", "GET /health/ready"], OPEN),
    **dict.fromkeys(["HEAD /health/live", "HEAD /health/ready"], OPEN),
    **dict.fromkeys(["GET /ui", "GET /ui/page.js", "GET /ui/charts.js", "GET /ui/page.css"], OPEN),
    **dict.fromkeys(["POST /v1/execute", "POST /v1/profile", "POST /v1/jobs"], ALL),
    **dict.fromkeys(["GET /v1/tensors", "POST /v1/tensors", "DELETE /v1/tensors"], ALL),
    **dict.fromkeys(["GET /v1/programs", "GET /v1/programs/{name}", "GET /v1/info"], ALL),
    **dict.fromkeys(["GET /v1/jobs", "GET /v1/usage", "GET /ui/status"], ALL),
    **dict.fromkeys(["GET /v2", "GET /v2/health/live", "GET /v2/health/ready"], ALL),
    **dict.fromkeys(["POST /v2/repository/index", "GET /v2/models/stats"], ALL),
    **{
        f"{'POST' if end == '/infer' else 'GET'} /v2/models/{{name}}{version}{end}": ALL
        for version in ("", "/versions/{version}")
        for end in ("", "/config", "/ready", "/stats", "/infer")
    },
    **dict.fromkeys(["GET /v1/tensors/{id}", "DELETE /v1/tensors/{id}"], 404),
    **dict.fromkeys(["GET /v1/jobs/{id}", "GET /v1/jobs/{id}/result", "DELETE /v1/jobs/{id}"], 404),
    **dict.fromkeys(["PUT /v1/programs/{name}", "DELETE /v1/programs/{name}"], 403),
    **dict.fromkeys(["GET /v1/users", "PUT /v1/users/{name}", "DELETE /v1/users/{name}"], ADMIN),
    **dict.fromkeys(["GET /metrics", "POST /v2/repository/models/{name}/load"], ADMIN),
    "POST /v2/repository/models/{name}/unload": ADMIN,
}


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    flags = "--max-queue-length=40", "--profile-seconds=0.2"
    with serving(folder, *flags, fault="slow_jobs") as running:
        running.folder = folder
        yield running


@pytest.fixture
def ada(box):
    with member(box, "ada") as added:
        yield added


@pytest.fixture
def bob(box):
    with member(box, "bob") as added:
        yield added


def occupy(box, user):
    """Gives the id of a job that holds the only worker until it is cancelled."""
    box.wait_for(workers=1, busy=0)
    job_id = user.submit_sleep(600).json()["id"]
    wait_until(lambda: user.status(job_id) == "running")
    return job_id


def test_every_route_as_each_kind_of_caller(box, ada, bob):
    routes = {f"{method} {each.path}" for each in app._ROUTES for method in each.methods}
    assert routes == ACCESS.keys()
    with member(box, "gone") as gone:
        pass

    def prepare(route):
        method, path = route.split()
        name, thing, body, query = "adas", "", None, {}
        if "users" in path:
            name = box.http.put("/v1/users/spare").json()["name"]
        elif "{name}" in path or path in ("/v1/execute", "/v1/profile", "/v1/jobs"):
            ada.http.put("/v1/programs/adas", json={"graph": SLEEP}).raise_for_status()
        if path == "/v1/tensors/{id}":
            thing = ada.client.put(np.ones(2)).id
        elif "{id}" in path:
            thing = ada.submit_sleep(0).json()["id"]
            wait_until(lambda: ada.status(thing) == "done")
        if method == "PUT" and "programs" in path:
            body = {"graph": SLEEP}
        elif method == "POST" and path.startswith("/v1"):
            body, query = {"inputs": [[0.0]]}, {} if "tensors" in path else {"program": "adas"}
        elif path.endswith("infer"):
            body = OIP
        elif route == "DELETE /v1/tensors":
            query = {"key": "unused"}
        return method, path.format(name=name, id=thing, version=1), {"json": body, "params": query}

    def status(token, method, path, options):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return anyone.request(method, path, headers=headers, **options).status_code

    with httpx.Client(base_url=box.url, timeout=120) as anyone:
        for route, access in ACCESS.items():
            call = prepare(route)
            strangers = {status(token, *call) for token in (None, "wrong", gone.token)}
            assert strangers == ({200} if access == OPEN else {401}), route
            if access in (OPEN, ALL):
                assert status(bob.token, *call) < 300, route
            else:
                assert status(bob.token, *call) == (403 if access == ADMIN else access), route
            assert (status(ada.token, *call) < 300) == (access != ADMIN), route
            # A registered program cannot be unloaded, which only the administrator is told.
            allowed = range(400, 401) if route.endswith("unload") else range(200, 300)
            assert status(box.token, *prepare(route)) in allowed, route


def test_a_token_is_shown_once_and_never_stored(box, ada):
    again = box.http.put("/v1/users/ada?max_resident_bytes=1KiB", json={"max_queued_jobs": 3})
    limits = {"max_queued_jobs": 3, "max_resident_bytes": 1024, "max_joules_per_day": None}
    assert (again.status_code, again.json()) == (200, {"name": "ada", **limits})
    assert again.json() in box.http.get("/v1/users").json()["users"]
    assert ada.client.run("identity", np.ones(1), executor="reference").report.user == "ada"
    for path in box.folder.rglob("*"):
        assert path.is_dir() or ada.token[3:].encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        ("Admin", b"", "choose another name"),
        ("ADA", b"", "there is a user ada"),
        ("eve", b'{"max_joules_per_day": "1kWh"}', "a kWh is 3.6e6"),
        ("=1+1", b"", "not a user name"),
        ("(idle)", b"", "not a user name"),
        ("eve", b'{"max_jobs": 1}', "no option 'max_jobs'; use max_queued_jobs"),
        ("eve", b'{"max_resident_bytes": -1}', "max_resident_bytes"),
        ("eve", b'{"max_queued_jobs": true}', "max_queued_jobs"),
        ("eve", b"[]", "must be empty, or JSON"),
    ],
)
def test_a_bad_user_is_refused(box, ada, name, body, words):
    reply = box.http.put(f"/v1/users/{name}", content=body)
    assert reply.status_code == 400
    assert re.search(words, reply.json()["detail"])


def test_another_user_s_tensors_are_out_of_reach(box, ada, bob):
    tensor = ada.client.put(np.arange(3.0))
    ada.client.run("identity", tensor, executor="reference")  # the worker now has it too
    inputs = {"inputs": [{"id": tensor.id}]}
    for route in ("execute", "profile"):
        reply = bob.http.post(f"/v1/{route}?program=identity", json=inputs)
        expect(reply, 404, "tensor_not_found", "another user's")
    with pytest.raises(jw.TensorNotFoundError):
        bob.client.run("identity", tensor)
    release = {"joulewire-release": tensor.id}
    bob.http.delete("/v1/tensors", headers=release)
    bob.http.post("/v1/execute?program=identity&executor=reference", json=ONE, headers=release)
    assert bob.client.tensors() == []
    assert [each.id for each in ada.client.tensors()] == [tensor.id]

    key = {"idempotency-key": "same"}
    ids = [each.http.post("/v1/tensors", json=ONE, headers=key).json() for each in (ada, bob)]
    assert ids[0]["outputs"] != ids[1]["outputs"]
    bob.http.delete("/v1/tensors?key=same")
    assert (len(ada.client.tensors()), bob.client.tensors()) == (2, [])


def test_nobody_borrows_another_s_graph_or_constants_by_digest(ada, bob):
    weights, x = np.random.default_rng(0).random(5000), np.zeros(5000)
    program = jw.trace(lambda x: x + weights, x)
    ada.client.run(program, x, executor="reference")
    route = f"/v1/programs/{program.digest}"
    bare = b"".join(bundle.encode(program.to_message(omit=program.constant_digests)))
    assert len(bare) < weights.nbytes
    assert ada.http.put(route, content=bare, headers=BUNDLE).is_success
    expect(bob.http.put(route, content=bare, headers=BUNDLE), 404, "program_not_found", "constant")
    run = bob.http.post(f"/v1/execute?program={program.digest}", json={"inputs": [x.tolist()]})
    for reply in (run, bob.http.get(route), bob.http.delete(route)):
        expect(reply, 404, "program_not_found", "there is no program")
    assert_identical(bob.client.run(program, x, executor="reference").value, weights)


def test_a_removed_user_s_work_stops_and_their_program_and_usage_stay(box, bob):
    before = box.info()["load"]["resident_bytes"]
    with member(box, "eve") as eve, ThreadPoolExecutor() as pool:
        eve.http.put("/v1/programs/eves", json={"graph": SLEEP})
        eve.client.put(np.ones(100))
        blocking = bob.submit_sleep(1).json()["id"]
        eve.submit_sleep(600)
        waiting = pool.submit(eve.client.run, "eves", np.array([600.0]), executor="reference")
        wait_until(lambda: len(eve.http.get("/v1/jobs").json()["jobs"]) == 2)
        box.http.delete("/v1/users/eve").raise_for_status()
        with pytest.raises(jw.AuthenticationError, match="eve was removed"):
            waiting.result()
        expect(eve.http.get("/v1/info"), 401, "unauthorized", "its user was removed")
    bob.http.delete(f"/v1/jobs/{blocking}")
    assert box.info()["load"]["resident_bytes"] == before
    assert [job["user"] for job in box.http.get("/v1/jobs").json()["jobs"]].count("eve") == 0
    assert box.http.put("/v1/programs/eves", json={"graph": SLEEP}).json()["owner"] == "eve"
    assert usage(box.http)["eve"]["joules"] > 0


def test_a_flood_fills_the_queue_but_another_user_goes_next(box, ada, bob):
    running = occupy(box, ada)
    flood = [ada.submit_sleep(600).json()["id"] for _ in range(40)]
    expect(ada.submit_sleep(600), 503, "busy", "max_queue_length=40")
    small = bob.submit_sleep(0).json()["id"]
    assert [job["id"] for job in bob.http.get("/v1/jobs").json()["jobs"]] == [small]
    expect(bob.http.get(f"/v1/jobs/{small}/result"), 409, "job_pending", "has not ended")
    for job_id in flood[1:]:
        ada.http.delete(f"/v1/jobs/{job_id}")

    box.http.put("/v1/users/ada", json={"max_queued_jobs": 1})
    refusal = ada.submit_sleep(0)
    expect(refusal, 429, "quota_exceeded", "max_queued_jobs=1; it lifts when one of them starts")
    assert refusal.headers["retry-after"] == "1"

    box.http.put("/v1/users/ada", json={"max_joules_per_day": 0})
    box.http.delete(f"/v1/jobs/{running}")
    wait_until(lambda: bob.status(small) == "done" and ada.status(flood[0]) == "failed")
    expect(ada.http.get(f"/v1/jobs/{running}/result"), 409, "job_cancelled", "cancelled by admin")
    for refusal in (ada.http.get(f"/v1/jobs/{flood[0]}/result"), ada.submit_sleep(0)):
        expect(refusal, 429, "quota_exceeded", "max_joules_per_day=0; it lifts at 00:00 UTC")
    assert 0 < int(refusal.headers["retry-after"]) <= 86400
    assert re.search(rf"{running} JOB .* 499 .* user=ada program=- joules=[1-9]", box.log())


def test_a_waiting_caller_hears_of_a_cancel_and_a_job_keeps_its_deleted_input(box, ada):
    tensor = ada.client.put(np.arange(1000.0))
    held = box.info()["load"]["resident_bytes"]
    ada.client.run(endless, np.array(-1.0), executor="xla")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(ada.client.run, endless, np.array(1.0), executor="xla")
        (listed,) = wait_until(lambda: ada.http.get("/v1/jobs").json()["jobs"])
        assert (listed["kind"], listed["status"]) == ("run", "running")
        body = bundle.encode_header([{"id": tensor.id}], {})
        job = ada.http.post("/v1/jobs?program=identity", content=body, headers=BUNDLE).json()
        tensor.delete()
        assert box.info()["load"]["resident_bytes"] == held + len(body)
        ada.http.delete(f"/v1/jobs/{listed['id']}")
        with pytest.raises(jw.JoulewireError, match="cancelled by ada"):
            call.result()
    wait_until(lambda: ada.status(job["id"]) == "done")
    reply = ada.http.get(f"/v1/jobs/{job['id']}/result").json()
    assert (reply["outputs"][0]["data"], reply["report"]["id"]) == (list(range(1000)), job["id"])
    ada.http.delete(f"/v1/jobs/{job['id']}")
    assert box.info()["load"]["resident_bytes"] == held - 8000


def test_tensors_and_results_share_a_user_s_resident_limit(box, bob):
    with member(box, "eve", max_resident_bytes=10_000) as eve:
        tensor = eve.client.put(np.ones(1000))
        with pytest.raises(jw.LimitError, match=r"holds 8000 .*=10000; it lifts when") as raised:
            eve.client.put(np.ones(1000))
        assert raised.value.code == "quota_exceeded"
        bob.client.put(np.ones(2000))
        body = bundle.encode_header([{"id": tensor.id}], {})
        route, kind = "/v1/jobs?program=identity", {"content-type": BUNDLE["content-type"]}
        job_id = eve.http.post(route, content=body, headers=kind).json()["id"]
        wait_until(lambda: eve.status(job_id) == "failed")
        expect(eve.http.get(f"/v1/jobs/{job_id}/result"), 429, "quota_exceeded", "needs 8000")
        tensor.delete()
        eve.client.put(np.ones(1250))


def test_a_resent_submission_is_one_job(ada):
    body = json.dumps({"graph": SLEEP, "inputs": [[0.0]]}) + "né"
    headers = {"content-type": "application/json", "idempotency-key": "k"}
    headers["joulewire-memo-bytes"] = "3"
    first, second = (ada.http.post("/v1/jobs", content=body, headers=headers) for _ in range(2))
    assert (first.status_code, first.json()) == (202, second.json())
    wait_until(lambda: ada.status(first.json()["id"]) == "done")
    assert ada.http.get(f"/v1/jobs/{first.json()['id']}").json()["memo"] == "né"
    assert len(ada.http.get("/v1/jobs").json()["jobs"]) == 1


@pytest.mark.slow
def test_results_expire_and_a_server_without_a_token_has_no_users(tmp_path):
    flags = "--tensor-idle-seconds=2", "--max-resident-tensors=1"
    with serving(tmp_path, *flags, token=None) as server:
        expect(server.http.put("/v1/users/ada"), 400, "invalid_request", "JOULEWIRE_TOKEN")
        job = server.http.post("/v1/jobs?program=identity", json=ONE).json()
        assert job["user"] == "admin"
        wait_until(lambda: server.http.get(f"/v1/jobs/{job['id']}").status_code == 404)
        assert server.info()["load"]["resident_bytes"] == 0
        assert server.http.post("/v1/jobs?program=identity", json=ONE).is_success
