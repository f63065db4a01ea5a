"""A rehearsal of `make gpu-report` on the simulated devices, at toy size. No timing is judged."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_report import MANUAL, PARTS, ROOT

pytestmark = pytest.mark.simulated


def report(*options):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--size", "toy", "--out", Path.cwd(), *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_every_part_fills_its_table_and_is_not_run_twice():
    page = Path(shutil.copy(MANUAL, "page.md")).resolve()
    first = report("--manual", page)
    assert first.returncode == 0, first.stdout + first.stderr
    written = page.read_text()
    sections = dict(re.findall(r"<!-- gpu-report: (\w+) -->\n(.*?)<!-- end -->", written, re.DOTALL))
    assert sorted(sections) == sorted(PARTS)
    assert all(re.search(r"\| [\d.]+ .*On 2 x simulated, at commit", text, re.DOTALL) for text in sections.values())
    assert "--devices 2" in sections["ddp"] and "| 0 | 0 |" in sections["tests"] and str(ROOT) not in written
    assert report("--manual", page).stdout.count("finished earlier") == len(PARTS) and page.read_text() == written


def test_simulated_figures_stay_out_of_the_manual():
    before, result = MANUAL.read_text(), report()
    assert result.returncode == 2 and "rehearsal" in result.stderr and MANUAL.read_text() == before
