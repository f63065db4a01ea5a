"""Every kind's example gets the same finding as a LightningModule and in a plain loop, by both routes."""

import re
from pathlib import Path

import pytest

from lightning_gradguard.kinds import INTERNAL, KINDS
from tests.cli.test_kind_pages import BETWEEN_RANKS, examples
from tests.frontends.loop.launch import run

HERE = Path(__file__).parent
SECTION = (HERE.parents[2] / "docs/loops.md").read_text().partition("## What differs from Lightning")[2]
DIFFERENT = re.findall(r"(?m)^\| `(\w+)` \| Not ", SECTION.partition("\n## ")[0])


def told(result):
    """Each alarm's kind, severity, line and records. A line of the loop's own is one of Lightning's there."""
    origins = [each["origin"] or {"file": ""} for each in result.alarms]
    lines = [origin["line"] if origin["file"].endswith("program.py") else None for origin in origins]
    return {
        (each["kind"], each["severity"], line, *[record["index"] for record in each["records"]])
        for each, line in zip(result.alarms, lines, strict=True)
    }


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != INTERNAL])
def test_same_finding(kind, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    source, ranks = examples(kind)[0], 1 + (kind in BETWEEN_RANKS)
    expected = told(run(source, guard=None, ranks=ranks))
    assert {each[0] for each in expected} == {kind}
    plain = source.replace("import lightning as L", "import plain as L")
    plain = plain.replace("from lightning_gradguard import GradGuard", "from plain import GradGuard")
    options = {"ranks": ranks, "beside": [HERE / "plain.py"]}
    announced = run(plain, "--announced", guard=None, **options)
    marked = run(plain, guard=["--rewind"] * (kind == "rewind"), **options)
    for result in (announced, marked):
        assert told(result) == (set() if kind in DIFFERENT else expected), result.output
