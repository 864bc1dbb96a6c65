import itertools
import math
import sys

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from joulewire._plot import plot
from joulewire_protocol.errors import RequestError, StorageError, UnsupportedError
from tests.support.profiles import profile, row

PRECISIONS = ["native", "float64", "float32", "tf32", "bfloat16", "float16"]
PLAIN = profile(row("native", 1, 1e-7))


@pytest.mark.parametrize(
    ("joules", "errors", "tolerance"),
    [
        ([1e-5] * 6, [0] * 6, None),
        ([1, 30, 1, 0.2, 0.1, 0.1], [1e-7, 0, 1e-7, 1e-4, math.inf, math.nan], 0),
    ],
)
def test_every_point_is_in_view_and_no_labels_overlap(
    tmp_path, monkeypatch, joules, errors, tolerance
):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, path: (figures.append(f), save(f, path)))
    plot(profile(*map(row, PRECISIONS, joules, errors), tolerance=tolerance), tmp_path / "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    [axes] = figures[0].axes
    labels = [text for text in axes.texts if text.get_text().startswith("xla")]
    assert len(labels) == 6
    assert all(axes.bbox.contains(*axes.transData.transform(label.xy)) for label in labels)
    boxes = [Text.get_window_extent(label) for label in labels]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.parametrize(
    ("shown", "name", "error", "message"),
    [
        (profile(row("native", None, 0)), "p.png", UnsupportedError, "nothing to plot"),
        (PLAIN, "p.docx", RequestError, "supported formats"),
        (PLAIN, "absent/p.png", StorageError, "No such file"),
    ],
)
def test_what_cannot_be_plotted_is_a_clear_error(tmp_path, shown, name, error, message):
    with pytest.raises(error, match=message):
        plot(shown, tmp_path / name)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(UnsupportedError, match=r"joulewire\[plot\]"):
        plot(PLAIN, tmp_path / "p.png")
