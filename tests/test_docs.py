"""The hand-written pages agree with the code."""

import inspect
import re
from pathlib import Path

import pytest

import joulewire as jw
from joulewire_protocol import errors
from joulewire_service.server import metrics
from joulewire_service.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_every_error_is_tabled_with_its_status_and_class():
    rows = re.findall(r"^\| (\d*) ?\| `(\w+)` \| (?:`(\w+)` )?\|", page("http.md"), re.M)
    tabled = {code: (status, name) for status, code, name in rows}
    for kind in vars(errors).values():
        if isinstance(kind, type) and issubclass(kind, jw.JoulewireError):
            status, name = tabled.pop(kind.code)
            assert status in ("", str(kind.status))
            assert name == (kind.__name__ if kind.__name__ in jw.__all__ else "")
    assert not tabled


def test_every_setting_and_metric_is_documented():
    names = [family.name for family in metrics.REGISTRY.collect()]
    names = [name.removeprefix("joulewire_") for name in names if name.startswith("joulewire_")]
    text = page("operations.md")
    assert not [name for name in [*Settings.model_fields, *names] if f"`{name}" not in text]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    prose = re.sub(r"```.*?```|`.*?`", "", path.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / (file or path.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_readme_leads_to_every_page():
    documentation = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    linked = {ROOT / file for file in re.findall(r"\]\((\S+\.md)\)", documentation)}
    assert linked == set(PAGES) - {ROOT / "README.md"}


def test_the_readme_has_one_place_for_the_benchmarks_figures():
    markers = re.findall(r"<!--.*?-->", (ROOT / "README.md").read_text())
    assert markers == ["<!-- make bench writes these figures -->", "<!-- end of figures -->"]


def test_the_index_lists_each_example_under_its_kind():
    scripts, kernels = (ROOT / "examples/README.md").read_text().split("## Kernels")
    files = sorted(ROOT.glob("examples/*.py"))
    for section, has_inputs in [(scripts, False), (kernels, True)]:
        listed = re.findall(r"^\| \[(\S+)\]\(\1\)", section, re.M)
        expected = [
            file.name for file in files if ("def inputs(" in file.read_text()) == has_inputs
        ]
        assert sorted(listed) == expected


def code_in(text):
    """The code blocks and code spans, since any word may turn up in prose."""
    blocks = re.findall(r"```.*?```|(?<=\n\n)(?:    [^\n]*\n)+|`[^`]+`", text, re.S)
    return "\n".join(blocks)


def test_the_public_names_are_the_documented_ones():
    code = "\n".join(code_in(path.read_text()) for path in PAGES)
    documented = set(re.findall(r"\bjw\.(\w+)", code))
    # A class that users only receive or catch may be named without the package.
    documented |= {name for name in jw.__all__ if name[0].isupper() and f"`{name}`" in code}
    assert documented == set(jw.__all__)
    assert {name for name in vars(jw) if not name.startswith("_")} == set(jw.__all__)


def test_the_clients_methods_and_their_options_are_the_documented_ones():
    code = code_in(page("sdk.md") + page("energy.md"))
    methods = {name for name in dir(jw.Client) if not name.startswith("_")}
    assert set(re.findall(r"\bclient\.(\w+)", code)) | {"close"} == methods
    assert {name for name in dir(jw.AsyncClient) if not name.startswith("_")} == (
        methods - {"close"} | {"aclose"}
    )
    for function in (jw.Client, jw.local, *(getattr(jw.Client, name) for name in methods)):
        for each in inspect.signature(function).parameters.values():
            if each.kind == each.KEYWORD_ONLY:
                assert re.search(rf"`{each.name}`|\b{each.name}=", code), each.name
