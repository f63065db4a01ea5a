"""Loops of awkward shapes under `gradguard run`. Each script names its kind, and has a corrected twin."""

import re

import pytest

from tests.frontends.loop.launch import SCRIPTS, run

shapes = pytest.mark.parametrize("path", sorted(set(SCRIPTS.glob("*.py")) - {SCRIPTS / "kit.py"}), ids=lambda p: p.stem)


@shapes
def test_fault_is_located(path):
    source = path.read_text()
    result = run(source)
    assert result.blamed == {(re.search(r'KIND = "(\w+)"', source)[1], "# origin" in source or None)}, result.output


@shapes
def test_healthy_twin_is_untouched(path):
    plain, guarded = (run(path.read_text(), "--fixed", guard=guard) for guard in (None, ()))
    assert plain.weights and (guarded.code, guarded.alarms, guarded.output) == (0, [], plain.output), guarded.output
