"""The golden vectors, as pytest parameters."""

import json
from pathlib import Path

import numpy as np
import pytest

from joulewire_protocol.codecs.json import parse_dtype

ROOT = Path(__file__).parents[1] / "vectors"


def cases(folder, expect):
    manifest = json.loads((ROOT / folder / "manifest.json").read_text())
    return [pytest.param(c, id=c["name"]) for c in manifest["cases"] if c["expect"] == expect]


def payload(folder, case):
    return (ROOT / folder / case["file"]).read_bytes()


def values(items, dtype="f64"):
    numbers = [float(item) if isinstance(item, str) else item for item in items]
    return np.array(numbers, parse_dtype(dtype, "vector"))
