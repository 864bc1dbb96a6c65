"""The page in headless Chromium, against real servers. `.ci/browser` installs what it needs."""

import csv
import itertools
import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

import joulewire as jw
from joulewire_protocol.units import format_joules
from tests.support.proxies import relaying
from tests.support.servers import endless, serving, wait_until
from tests.support.teams import Member

pytestmark = pytest.mark.browser
MARKUP = '<img src=x onerror="alert(1)"><b>' + "W" * 150
NUMBERS = itertools.count()


class User(Member):
    def __init__(self, server):
        name = f"user{next(NUMBERS)}"
        super().__init__(server, name, server.http.put(f"/v1/users/{name}").json()["token"])

    def call(self, method, path, **options):
        return self.http.request(method, path, **options).raise_for_status()

    def run(self):
        self.call("POST", "/v1/execute?program=identity&executor=reference", json={"inputs": [1]})

    def submit_endless(self):
        path = "/v1/jobs?program=endless&executor=reference"
        return self.call("POST", path, json={"inputs": [1.0]}).json()["id"]


@pytest.fixture
def user(team):
    return User(team)


def enter(page, token):
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.insert_text(token)
    page.keyboard.press("Enter")


def sign_in(page, url, token):
    page.goto(f"{url}/ui")
    enter(page, token)
    expect(page.locator("#summary")).to_be_visible()


def refresh(page):
    """The page polls at once when it comes back into view."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def alter(page, path, change):
    """For what this machine's server cannot be made to say."""

    def answer(route):
        reply = route.fetch()
        route.fulfill(response=reply, json=change(reply.json()) if reply.ok else None)

    page.route(re.compile(re.escape(path)), answer)


def row(key, joules, method, **more):
    low, high = (0, None) if joules is None else (joules / 2, joules * 2)
    figures = {"joules": joules, "low_joules": low, "high_joules": high}
    return {"key": key, "jobs": 1, "method": method} | figures | more


def days_ago(days):
    return str(datetime.now(UTC).date() - timedelta(days))


def cancel_button(page, job):
    return page.locator(f"[data-cancel='{job}']")


def tile(page, label):
    return page.locator(f"dt:text-is('{label}') + dd")


def assert_usable(page):
    for width, scheme in (1280, "light"), (360, "dark"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        found = Axe().run(page)
        assert not found.violations_count, found.generate_report()
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_wrong_token_a_right_one_and_a_removed_one(page, team, user):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{team.url}/ui")
    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.locator("#token-problem")).to_be_empty()
    enter(page, "wrong ☃")
    expect(page.locator("#token-problem")).to_contain_text("ask the administrator for a new one")
    assert_usable(page)
    enter(page, f" {user.token} ")
    expect(page.locator("#user")).to_have_text(user.name)
    page.reload()
    expect(page.locator("#user")).to_have_text(user.name)
    team.http.delete(f"/v1/users/{user.name}")
    refresh(page)
    expect(page.locator("#token-problem")).to_contain_text("its user was removed")
    expect(page.locator("#dashboard")).to_be_hidden()
    assert not [url for url in urls if user.token in url or not url.startswith(team.url)]


def test_signing_out_forgets_the_token_and_the_figures(page, team, user):
    user.run()
    sign_in(page, team.url, user.token)
    expect(page.locator("#by-user")).to_contain_text(user.name)
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#by-user")).to_be_empty()
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_server_with_no_token_or_meter_that_is_empty_then_goes_and_comes_back(page, tmp_path):
    no_meter = f"--powercap-dir={tmp_path}"
    with serving(tmp_path, no_meter, token=None) as server:
        page.goto(f"{server.url}/ui")
        expect(page.locator("#summary")).to_contain_text("Run one, or choose a longer period")
        expect(page.locator("#job-list")).to_contain_text("Start one with client.submit")
        expect(page.locator("#devices")).to_contain_text("no RAPL package under")
        expect(page.get_by_label("Token")).to_be_hidden()
        expect(page.get_by_role("button", name="Sign out")).to_be_hidden()
        assert_usable(page)
        with server.client() as client:
            client.run(np.sort, np.arange(1e6), executor="reference")
        page.get_by_label("Today").check()
        expect(page.locator("#by-user li")).to_contain_text(re.compile("admin≈.*1 job.*modelled"))
        expect(page.locator("#summary")).not_to_contain_text(re.compile("CO₂|Cost|idle"))
        expect(tile(page, "Now")).to_contain_text("≈")
    refresh(page)
    expect(page.locator("#problem")).to_contain_text("Check that it is running")
    expect(tile(page, "Now")).to_have_text("unknown")
    with serving(tmp_path, no_meter, f"--port={server.port}", token=None):
        expect(page.locator("#problem")).to_be_empty()


def test_behind_a_proxy_with_a_prefix(page, team, user):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    with relaying(team) as relay:
        sign_in(page, f"{relay.url}/prefix", user.token)
        assert not [url for url in urls if not url.startswith(f"{relay.url}/prefix/")]
        relay.before = lambda request: 502
        refresh(page)
        expect(page.locator("#problem")).to_contain_text("The server is not answering")
        relay.before = lambda request: request.path == "/v1/usage" and 504
        page.get_by_label("Year").check()
        expect(page.locator("#usage-problem")).to_contain_text("could not be read")
        expect(page.locator("#summary")).to_be_hidden()  # it was another period's
        expect(page.locator("#problem")).to_be_empty()
        page.goto("about:blank")


def test_a_users_figures_and_csv_are_the_servers(page, team, user):
    User(team).run()
    user.run()
    user.run()
    sign_in(page, team.url, user.token)
    (found,) = user.call("GET", "/v1/usage").json()["rows"]
    joules, low, high = (format_joules(found[f"{each}joules"]) for each in ("", "low_", "high_"))
    shown = (
        rf"^{user.name}(≈ )?{joules}2 jobs · .*g CO₂ · cost .*{low} to {high} · {found['method']}$"
    )
    expect(page.locator("#by-user li")).to_have_text([re.compile(shown.replace(" ", r"\s"))])
    expect(page.locator("#by-program .name")).to_have_text(["identity"])
    expect(page.locator("#day-chart .mark")).to_have_count(1)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV by program").click()
    with download.value.path().open() as file:
        (saved,) = csv.DictReader(file)
    assert (saved["key"], float(saved["joules"])) == ("identity", pytest.approx(found["joules"]))


def test_the_period_is_in_the_servers_days_whatever_the_browsers_clock(page, team, user):
    page.clock.set_fixed_time(datetime(2001, 2, 3))
    sign_in(page, team.url, user.token)
    page.get_by_label("7 days").focus()
    for days in 29, 364, None:
        query = f"by=day&since={days_ago(days)}" if days else "by=day"
        with page.expect_request(f"{team.url}/v1/usage?{query}"):
            page.keyboard.press("ArrowRight")


def test_it_does_not_poll_while_hidden(page, team, user):
    page.clock.install()
    sign_in(page, team.url, user.token)
    page.evaluate("""() => {
        Object.defineProperty(document, "hidden", {value: true, configurable: true});
        const fetch = window.fetch;
        window.fetches = 0;
        window.fetch = (...given) => (window.fetches++, fetch(...given));
    }""")
    refresh(page)
    page.clock.run_for(600_000)
    assert page.evaluate("fetches") == 0
    page.evaluate("delete document.hidden")
    refresh(page)
    assert page.evaluate("fetches") > 0


def test_modelled_figures_are_marked_and_unknown_ones_are_never_zero(page, team, user):
    rows = [
        row(days_ago(3), 1500, "measured", cost=12.5),
        row(days_ago(2), 999.6, "modelled", cost=0.25),
        row(days_ago(0), None, "unavailable", low_joules=3, cost=None),
    ]
    watts = [(10, 1), (None, 1), (30, 1), (None, 2)]
    power = [
        {"time": 5 * step, "metered_watts": metered, "modelled_watts": modelled}
        for step, (metered, modelled) in enumerate(watts)
    ]
    alter(page, "/v1/usage", lambda _: {"rows": rows})
    alter(page, "/ui/status", lambda status: status | {"power": power})
    sign_in(page, team.url, user.token)
    expect(page.locator("#by-user .figure")).to_have_text(["1.5 kJ", "≈ 1 kJ", "unknown"])
    expect(page.locator("#by-user li").last).to_contain_text("at least 3 J")
    for chart in "#by-user", "#day-chart":
        marks = page.locator(f"{chart} .mark")
        fills = marks.evaluate_all("all => all.map((each) => getComputedStyle(each).fill)")
        assert ["#hatch" in fill for fill in fills] == [False, True]
    for label in "Total", "Cost", "Now":
        expect(tile(page, label)).to_have_text("unknown")
    expect(tile(page, "Without a meter")).to_have_text("≈ 2 W")
    expect(tile(page, "Mean")).to_have_text("≈ 21 W")  # of the steps in which all is known
    for method in "measured", "modelled":
        expect(page.locator(f"#power-chart .area.{method}")).to_have_count(2)  # with a gap between
    page.get_by_label("Year").check()
    expect(page.locator("#day-chart .merged.modelled")).to_have_css("fill", 'url("#hatch")')
    expect(page.locator("#day-chart")).to_contain_text("?")


class TestWithJobs:
    """These share a job that holds the worker, since stopping one costs a new worker."""

    @pytest.fixture(scope="class")
    @staticmethod
    def user(team):
        yield (user := User(team))
        team.http.delete(f"/v1/users/{user.name}")

    @pytest.fixture(scope="class")
    @staticmethod
    def running(team, user):
        with team.client() as client:
            client.register("endless", jw.trace(endless, np.array(1.0)))
        job = user.submit_endless()
        wait_until(lambda: user.status(job) == "running")
        return job

    @pytest.fixture
    def jobs(self, user, running):
        """One that runs and two that wait."""
        ids = [running, user.submit_endless(), user.submit_endless()]
        yield ids
        for job in ids[1:]:
            user.call("DELETE", f"/v1/jobs/{job}")

    def test_the_administrator_sees_the_meter_and_everyones_work(self, page, team, user, jobs):
        sign_in(page, team.url, team.token)
        # Loosely, since the thread that counts may be kept waiting.
        expect(tile(page, "Now")).to_have_text(re.compile(r"^[34]\d(\.\d)?\sW$"))
        expect(page.locator("#power-chart .area.measured").first).to_be_visible()
        expect(page.locator("#devices")).to_contain_text("rapl a meter, in use")
        expect(page.locator("#devices")).to_contain_text("1 of 1 worker busy")
        expect(page.locator("#job-counts")).to_have_text("1 running, 2 waiting")
        expect(page.locator("#job-list li").first).to_contain_text(f"{user.name} · running for")
        expect(page.locator("#by-user li").last).to_contain_text("Idle and unattributed")
        page.get_by_text("Each day's figures").click()
        assert_usable(page)

    def test_cancelling_by_keyboard_keeps_the_focus_through_refreshes(self, page, team, user, jobs):
        sign_in(page, team.url, user.token)
        for _ in jobs:
            page.keyboard.press("Tab")
        expect(cancel_button(page, jobs[2])).to_be_focused()
        user.call("DELETE", f"/v1/jobs/{jobs[1]}")
        refresh(page)
        expect(page.locator("#job-list li")).to_have_count(2)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text(f"Cancelled endless of {user.name}.")
        expect(page.locator("#job-counts")).to_have_text("1 running, 0 waiting")
        expect(cancel_button(page, jobs[2])).to_be_focused()
        expect(cancel_button(page, jobs[2])).to_be_disabled()
        assert [user.status(job) for job in jobs] == ["running", "cancelled", "cancelled"]

    def test_a_refresh_neither_loses_a_click_nor_moves_it(self, page, team, user, jobs):
        sign_in(page, team.url, user.token)
        cancel_button(page, jobs[2]).hover()
        page.mouse.down()
        user.call("DELETE", f"/v1/jobs/{jobs[1]}")
        later = user.submit_endless()
        jobs.append(later)
        refresh(page)
        expect(cancel_button(page, later)).to_be_attached()
        page.mouse.up()
        expect(page.get_by_role("status")).to_contain_text("Cancelled")
        statuses = [user.status(job) for job in jobs]
        assert statuses == ["running", "cancelled", "cancelled", "queued"]

    def test_a_cancel_that_fails_says_so(self, page, team, user, jobs):
        sign_in(page, team.url, user.token)
        page.route("**/v1/jobs/*", lambda route: route.abort())
        cancel_button(page, jobs[0]).click()
        expect(page.get_by_role("status")).to_contain_text("Could not cancel endless")
        expect(cancel_button(page, jobs[0])).to_be_enabled()

    def test_names_stay_text(self, page, team, user, jobs):
        def marked(record, *fields):
            return record | dict.fromkeys(fields, MARKUP)

        def marked_info(info):
            devices = [marked(each, "node", "name", "xla_problem") for each in info["devices"]]
            meters = [marked(each, "node", "device", "source", "detail") for each in info["meters"]]
            return info | {"devices": devices, "meters": meters}

        def marked_jobs(listing):
            return {"jobs": [marked(job, "user", "program") for job in listing["jobs"]]}

        alter(page, "/ui/status", lambda status: marked(status, "user"))
        alter(page, "/v1/info", marked_info)
        alter(page, "/v1/jobs", marked_jobs)
        for by in "user", "program":
            alter(page, f"/v1/usage?by={by}", lambda _: {"rows": [row(MARKUP, 1, "measured")]})
        sign_in(page, team.url, user.token)
        for part in "#user", "#job-list", "#by-user", "#by-program", "#devices":
            expect(page.locator(part)).to_contain_text(MARKUP)
        expect(page.locator("img")).to_have_count(0)
        assert_usable(page)
