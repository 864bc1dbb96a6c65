"""The tutorial and the README's first example run, and print what their pages show."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.servers import clean_environment

ROOT = Path(__file__).parents[1]
MEASURED = r"\d[\d.,]* (?:[mµn]?s|[kmµn]?J)\b"
ACCOUNT_ROWS = r"(?:.* modelled\n)+"
END_OF_BLOCK = "--- end of block ---"


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / page).read_text(), re.S | re.M)


def shows(shown, printed):
    """Whether the two agree, except in spacing, times, joules and what `...` leaves out."""

    def normalised(text):
        lines = (" ".join(line.split()) for line in text.splitlines())
        text = re.sub(MEASURED, "FIGURE", "".join(line + "\n" for line in lines))
        # The rows of an account are in the order of their joules.
        return re.sub(ACCOUNT_ROWS, lambda rows: "".join(sorted(rows[0].splitlines(True))), text)

    pattern = re.escape(normalised(shown))
    pattern = re.sub(r"^\\\.\\\.\\\.\\\n", lambda _: r"(?:.*\n)*", pattern, flags=re.M)
    return re.fullmatch(pattern.replace(r"\.\.\.", ".*"), normalised(printed)) is not None


def run_in_shell(script, folder):
    """Gives what it prints with no energy counter, and ends every process that it started."""
    environment = clean_environment() | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "JOULEWIRE_POWERCAP_DIR": str(folder / "absent"),
        "JOULEWIRE_WORKERS": "1",
        "no_proxy": "127.0.0.1",
    }
    output, errors = folder / "stdout", folder / "stderr"
    with output.open("w") as stdout, errors.open("w") as stderr:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=environment,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        status = shell.wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert status == 0, output.read_text() + errors.read_text()
    assert "Warning" not in errors.read_text()
    return output.read_text()


@pytest.mark.parametrize(
    ("printed", "agrees"),
    [
        ("ada  3 jobs 1.2 J on cpu\nend", True),
        ("ada 3 jobs 40 µJ on cpu\none\ntwo\nend", True),
        ("ada 4 jobs 5 mJ on cpu\nend", False),
        ("ada 3 jobs 5 mJ on\ncpu\nend", False),
        ("ada 3 jobs 5 mJ on cpu\nend\nmore", False),
        ("", False),
    ],
)
def test_only_measured_figures_may_differ_from_the_page(printed, agrees):
    assert shows("ada 3 jobs 5 mJ on ...\n...\nend\n", printed) == agrees


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    commands, shown = [], {}
    for language, code in blocks_of("docs/tutorial.md"):
        if language == "python":
            (tmp_path / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code)
        elif language == "sh":
            commands.append(code.replace("8470", port))
        else:
            assert language == "text"
            shown[len(commands) - 1] = code
    script = f"echo '{END_OF_BLOCK}'\n".join(commands)
    outputs = run_in_shell(script, tmp_path).split(END_OF_BLOCK + "\n")
    assert len(outputs) == len(commands)
    for index, printed in enumerate(outputs):
        assert shows(shown.get(index, ""), printed), f"{commands[index]}printed:\n{printed}"


def test_the_readme_opens_with_the_quickstart_example():
    _, code = blocks_of("README.md")[0]
    _docstring, example = (ROOT / "examples/quickstart.py").read_text().split("\n\n", 1)
    assert code == example


@pytest.mark.slow
def test_the_quickstart_prints_what_the_readme_shows(tmp_path):
    (_, code), (_, shown) = blocks_of("README.md")[:2]
    (tmp_path / "quickstart.py").write_text(code)
    printed = run_in_shell("python quickstart.py", tmp_path)
    assert shows(shown, printed), printed
