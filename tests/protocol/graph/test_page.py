"""docs/graph.md says what the code does."""

import json
import re

import numpy as np

from docs.generate_graph import PAGE, page
from joulewire_protocol.graph import Graph
from tests.support.execution import execute


def test_the_reference_is_current():
    assert PAGE.read_text() == page(), "run `python docs/generate_graph.py`"


def test_the_example_gives_the_stated_output():
    graph = Graph.parse(json.loads(re.search(r"```json(.*?)```", PAGE.read_text(), re.S)[1]))
    inputs = np.float32([[1, 2], [3, -4]]), np.float32([[5], [6]])
    assert execute("reference", graph, inputs)[0].tolist() == [[17], [0]]
