"""Every program in benchmarks/cases, by the rules in its README."""

import inspect

import pytest
import torch

from benchmarks.scoring.case import CASE_FILES, load
from benchmarks.scoring.launch import run
from benchmarks.scoring.rank import GUARD
from benchmarks.scoring.verdicts import broken_problems, healthy_problems
from tests.harness import DEVICE

FOLLOWS_COLLECTIVES = "has_torch_function" in inspect.getsource(torch.distributed.all_gather)
CASES = [load(name) for name in CASE_FILES]


@pytest.mark.parametrize("case", [case for case in CASES if case.breaks_on(DEVICE)], ids=lambda case: case.name)
def test_broken_program_is_diagnosed(case):
    if case.expect["kind"] == "graph_cut" and "all_gather" in case.program and not FOLLOWS_COLLECTIVES:
        pytest.skip("this torch hides its collectives from function modes")
    outcome = run(case, fixed=False, tool=GUARD, device=DEVICE)
    print(outcome.output)
    assert list(broken_problems(case, outcome)) == []


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_healthy_program_is_untouched(case):
    outcome = run(case, fixed=True, tool=GUARD, device=DEVICE)
    print(outcome.output)
    assert all(ending.calls for ending in outcome.endings)
    assert list(healthy_problems(outcome, run(case, fixed=True, tool=None, device=DEVICE))) == []
