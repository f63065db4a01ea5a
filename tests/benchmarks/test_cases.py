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
_NO_SPARSE = pytest.mark.unsimulated(reason="it has no sparse tensors")
_HOST_KERNELS = pytest.mark.unsimulated(reason="a CPU kernel refuses the types that CUDA's autocast gives it")
MARKS = {
    "backward_sqrt_distance_in_sparse": _NO_SPARSE,
    "healthy_lazy_modules_sparse": _NO_SPARSE,
    "scaler_attention_scores_overflow": _HOST_KERNELS,
    "scaler_optimizer_holds_stale": _HOST_KERNELS,
    "healthy_frozen_encoder_fast_path": _HOST_KERNELS,
}


def marked(case, *, is_broken):
    marks = [mark for start, mark in MARKS.items() if case.name.startswith(start)]
    if is_broken and not case.breaks_on("cuda"):
        marks.append(pytest.mark.cpu(reason="this program does not break on a GPU"))
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", [marked(case, is_broken=True) for case in CASES if case.breaks_on(DEVICE)])
def test_broken_program_is_diagnosed(case):
    if case.expect["kind"] == "graph_cut" and "all_gather" in case.program and not FOLLOWS_COLLECTIVES:
        pytest.skip("this torch hides its collectives from function modes")
    outcome = run(case, fixed=False, tool=GUARD, device=DEVICE)
    print(outcome.output)
    assert list(broken_problems(case, outcome)) == []


@pytest.mark.parametrize("case", [marked(case, is_broken=False) for case in CASES])
def test_healthy_program_is_untouched(case):
    outcome = run(case, fixed=True, tool=GUARD, device=DEVICE)
    print(outcome.output)
    assert all(ending.calls for ending in outcome.endings)
    assert list(healthy_problems(outcome, run(case, fixed=True, tool=None, device=DEVICE))) == []
