"""The examples on the pages of the kinds that need two ranks, as printed and with their diffs applied."""

import contextlib
import runpy
from pathlib import Path

import pytest

from lightning_gradguard import GradGuardError
from lightning_gradguard.report import files
from tests.cli.test_kind_pages import examples
from tests.distributed.launch import launch
from tests.harness import line_of, reports


def running(rank, path):
    with contextlib.suppress(GradGuardError):
        return runpy.run_path(path)["trainer"].global_step


@pytest.mark.parametrize(
    ("kind", "line"), [("replica_drift", "loss.backward()"), ("rank_desync", "return"), ("duplicate_data", None)]
)
def test_example_gives_its_kind_and_its_diff_cures_it(kind, line):
    broken, fixed = Path("broken.py").absolute(), Path("fixed.py").absolute()
    for path, source in zip((broken, fixed), examples(kind), strict=True):
        path.write_text(source)
    assert all(launch(running, str(fixed))[0]) and not reports()
    launch(running, str(broken))
    (finding,) = map(files.load, reports())
    assert (finding.kind, finding.origin and line_of(finding.origin).strip()) == (kind, line)
