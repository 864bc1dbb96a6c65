import importlib.util
import os

import pytest

from tests.support.servers import serving
from tests.support.teams import FakePackage

collect_ignore = [] if importlib.util.find_spec("playwright") else ["test_page.py"]
OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    """A server with one worker, a meter that counts 40 W, and rates for CO2 and cost."""
    folder = tmp_path_factory.mktemp("team")
    flags = "--grams-per-kwh=400", "--price-per-kwh=0.3"
    with (
        FakePackage(folder / "rapl", 40, 0) as meter,
        serving(folder, meter.flag, *flags) as server,
    ):
        yield server


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        path = os.environ["CHROMIUM"]
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE.split())


@pytest.fixture
def page(browser):
    """It fails the test if a script throws, or if the browser has to enforce the page's policy."""
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
        page.unroute_all(behavior="ignoreErrors")
        assert not faults
