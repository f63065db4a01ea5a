"""A damaged or huge stored file gets one line and exit code 2 from each command, and never a traceback."""

import copy
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_gradguard.serialization.reading import DEEPEST
from tests.cli.programs import fail, source, with_a_zero

RELEASE = Path(__file__).parents[1] / "released/a5229d1"
FINDING, SKIPPED, MANIFEST = "run/report/finding.json", "run/skipped.jsonl", "run/report/repro/repro.json"
VIEWS = [("show", "run"), ("show", "run", "--json"), ("report", "run")]
REPLAY = ("replay", "run", "--model", "program:Model")
JUNK = [None, True, -1, 0, 2**62, 10**30, 0.5, float("nan"), "", "x" * 200, "\ud800\x1b[2J", [], [None], {}, {"a": []}]


@pytest.fixture
def released(program):
    shutil.copytree(RELEASE, "run")
    program((RELEASE / "train.py").read_text())


def damaged(data, rng):
    """Cut or overwrite some bytes, or replace or drop one value, chosen by a walk down from the top."""
    if (how := rng.random()) < 0.15:
        at = rng.randrange(len(data))
        return data[:at] + (rng.randbytes(3) + data[at + 3 :] if how < 0.1 else b"")
    document = holder = json.loads(data)
    while True:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = rng.choices(keys, [min(len(json.dumps(holder[key])), 400) ** 0.5 for key in keys])[0]
        if not (isinstance(holder[key], dict | list) and holder[key]) or rng.random() < 0.2:
            break
        holder = holder[key]
    if how < 0.3:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(rng.choice(JUNK))
    return json.dumps(document).encode()


def assert_refused(result, name):
    assert result.code == 2 and len(result.err.splitlines()) == 1 and name in result.err, result.err[:3000]
    assert len(result.err) < 600


@pytest.mark.parametrize("name", [FINDING, SKIPPED, MANIFEST])
def test_fuzzed_file_is_shown_or_refused_in_one_line(released, gradguard, name):
    sound, codes = Path(name).read_bytes(), set()
    for seed in range(int(os.environ.get("FUZZ_ROUNDS", 100))):
        Path(name).write_bytes(damaged(sound, random.Random(seed)))
        for command in [*VIEWS, *[("show", name), ("show", name, "--json")] * (name != MANIFEST)]:
            result = gradguard(*command)
            codes.add(result.code)
            if result.code or result.err:
                assert_refused(result, name)
            if "--json" in command and result.out:
                json.loads(result.out, parse_constant=pytest.fail)
            assert "\x1b" not in result.out + result.err
    assert codes == {0, 2}


@pytest.mark.parametrize("has_checksum", [True, False])
def test_fuzzed_manifest_is_replayed_or_refused_in_one_line(program, gradguard, has_checksum):
    init = "self.calls, self.rng, self.norm = 0, random.Random(0), nn.BatchNorm1d(4)"
    step = "self.calls += 1\nreturn self.net(self.norm(batch.log())).square().mean()"
    folder = fail(program(source(step, init=init)).Model())
    path, codes = folder / "repro/repro.json", set()
    sound = json.loads(path.read_text())
    if not has_checksum:
        del sound["values_crc32"]
    for seed in range(int(os.environ.get("FUZZ_ROUNDS", 60))):
        path.write_bytes(damaged(json.dumps(sound).encode(), random.Random(seed)))
        result = gradguard("replay", folder, "--model", "program:Model")
        codes.add(result.code)
        if not has_checksum and 'program.py", line' in result.err:
            continue  # one sound value took another's place, and the program's own error is shown
        assert len(result.err.splitlines()) <= (result.code == 2), (seed, result.err)
    assert codes >= {1, 2}


@pytest.mark.parametrize("name", [FINDING, SKIPPED, MANIFEST])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"schema": 1, "gradguard_repro": 1', "truncated"),
        (b'{"schema": 2, "gradguard_repro": 2}', "upgrade"),
        (b"\xff" * 100, "not JSON"),
        (b"[" * (DEEPEST + 1) + b"]" * (DEEPEST + 1), f"nested more than {DEEPEST} deep"),
        (b"[" * 200_000, f"nested more than {DEEPEST} deep"),
        (2**31, "larger than"),
        (None, "not a regular file"),
    ],
    ids=["truncated", "newer", "binary", "deep", "endless", "huge", "pipe"],
)
def test_each_command_names_the_file_and_the_reason(released, gradguard, name, content, message):
    Path(name).unlink()
    if content is None:
        os.mkfifo(name)
    elif isinstance(content, int):
        Path(name).touch()
        os.truncate(name, content)
    else:
        Path(name).write_bytes(content)
    for command in [*VIEWS, *[REPLAY] * (name != SKIPPED)]:
        assert_refused(result := gradguard(*command), name)
        assert message in result.err


def test_repro_beside_a_damaged_finding_replays_when_it_is_named(released, gradguard):
    Path(FINDING).write_text("{")
    assert gradguard("replay", "run/report/repro", "--model", "program:Model").code == 1


@pytest.mark.parametrize(("count", "message"), [(3, "3 lines in all"), (50_000, "gave up after 1000")])
def test_damaged_lines_get_one_complaint_and_the_sound_ones_count(released, gradguard, count, message):
    line = Path(SKIPPED).read_bytes()
    Path(SKIPPED).write_bytes(line + b"x\n" * count + line)
    assert_refused(result := gradguard("show", "run"), "line 2")
    assert message in result.err and ("2 skipped batches" if count == 3 else "1 skipped batch") in result.out


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
@pytest.mark.parametrize(("name", "message"), [(SKIPPED, "longer than 16 MiB"), (FINDING, "does not fit in memory")])
@pytest.mark.unsimulated(reason="the simulation imports torch in every process")
def test_file_within_its_size_limit_under_a_small_memory_cap(released, name, message):
    if name == SKIPPED:
        os.truncate(name, 2**29)
    else:
        Path(name).write_text("[" + "[[]]," * 3_000_000 + "0]")
    done = subprocess.run(
        [sys.executable, "-m", "lightning_gradguard", "show", "run"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**28, 2**28)),
    )
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1 and message in done.stderr


def test_swapped_batch_is_caught_by_the_checksum(program, gradguard):
    path = fail(program(source()).Model()) / "repro/repro.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, indent=4))
    assert gradguard("replay", "reports", "--model", "program:Model").code == 1
    manifest["steps"][0]["batch"] = manifest["state"]["tensors"]["net.weight"]
    path.write_text(json.dumps(manifest))
    assert_refused(gradguard("replay", "reports", "--model", "program:Model"), "checksum")


def test_deepest_batch_that_a_repro_stores_is_within_the_limit(program, gradguard):
    def collate(rows):
        deep = 0
        for _ in range(40):
            deep = {"inner": deep}
        return {"x": torch.stack(rows), "deep": deep}

    module = program(source("return self.net(batch['x'].log()).square().mean()")).Model()
    assert gradguard("replay", fail(module, with_a_zero(), collate=collate), "--model", "program:Model").code == 1
