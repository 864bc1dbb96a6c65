"""The manual's table of functions is the tracer's own."""

from docs.generate_numpy import PAGE, page


def test_the_table_is_current():
    assert PAGE.read_text() == page(), "run `python docs/generate_numpy.py`"
