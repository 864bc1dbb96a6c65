"""What the server sends for the page. These tests need no browser."""

import re

import httpx
import pytest


def test_the_page_and_all_that_it_names_need_no_token(server):
    page = httpx.get(f"{server.url}/ui")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert not re.search(r"unsafe|http|\*", policy)
    named = re.findall(r'(?:src|href)="(?!#|data:)([^"]*)"', page.text)
    assert named == ["ui/page.css", "ui/page.js"]
    for path, kind in zip([*named, "ui/charts.js"], ["css", *["javascript"] * 2], strict=True):
        reply = httpx.get(f"{server.url}/{path}")
        assert reply.headers["content-type"] == f"text/{kind}; charset=utf-8"


@pytest.mark.parametrize("path", ["/ui/index.html", "/ui/..%2Fapp.py", "/ui/page.js/"])
def test_no_other_file_is_served(server, path):
    assert server.http.get(path).status_code == 404
