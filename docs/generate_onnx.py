"""Rewrites the operator tables in onnx.md by running onnx's node tests.

Run it from the repository's root, as `python -m docs.generate_onnx`.
"""

from collections import defaultdict
from pathlib import Path

import onnx

from joulewire_tracer.onnx.registry import MICROSOFT, OPERATORS
from tests.support.onnx_cases import FAMILIES, cases_of, refusal_of

PAGE = Path(__file__).with_name("onnx.md")
MARKER = "<!-- docs/generate_onnx.py writes everything below this line. -->"
_CAUSES = {  # a phrase of the refusal, and its name in the table
    "ai.onnx.ml": "unsupported",
    "dtype": "dtype",
    "only tensors": "sequence or optional",
    "random": "random",
    "noise": "random",
    "differently": "ambiguous",
    "opset": "old opset",
}


def refusals_by_operator() -> dict[str, list[str | None]]:
    """What becomes of each case on the reference executor. Expanded twins follow their case."""
    found: dict[str, list[str | None]] = defaultdict(list)
    for family in FAMILIES:
        operator = ""
        for case in cases_of(family):
            if "_expanded" not in case.name:
                operator = case.model.graph.node[-1].op_type
            found[operator].append(refusal_of(case, ["reference"]))
    return found


def _cause(refusal: str) -> str:
    return next((name for phrase, name in _CAUSES.items() if phrase in refusal), "unsupported")


def page(found: dict[str, list[str | None]]) -> str:
    everything = [refusal for refusals in found.values() for refusal in refusals]
    whole, rows = [], ["| operator | pass | refused | why |", "| --- | --- | --- | --- |"]
    for operator, refusals in sorted(found.items()):
        causes = [_cause(each) for each in refusals if each]
        if causes:
            listed = ", ".join(sorted(set(causes)))
            rows.append(
                f"| {operator} | {len(refusals) - len(causes)} | {len(causes)} | {listed} |"
            )
        else:
            whole.append(f"{operator} ({len(refusals)})")
    untested = sorted(op for domain, op in OPERATORS if not domain and op not in found)
    fused = sorted(op for domain, op in OPERATORS if domain == MICROSOFT)
    parts = [
        PAGE.read_text().partition(MARKER)[0] + MARKER,
        f"Of the {len(everything):,} node tests that onnx {onnx.__version__} generates, "
        f"{everything.count(None):,} pass at their own tolerances, and the rest are refused.",
        "### Every case passes",
        ", ".join(whole) + ".",
        "### Some cases are refused",
        "\n".join(rows),
        "### Without a case of their own",
        ", ".join(untested) + ".",
        f"From `{MICROSOFT}`: {', '.join(fused)}.",
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(refusals_by_operator()))
