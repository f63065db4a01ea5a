"""What `save_repro=True` writes, and what opening it does."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_gradguard.repro import files as repro_files
from tests.cli.programs import SAFE_LOG, fail, positive, source

FROZEN = Path(__file__).parent / "format1"


def manifest_of(folder):
    return repro_files.read_manifest(folder / "repro")


def test_no_tensor_reaches_the_disk_unless_asked(program, gradguard):
    folder = fail(program(source()).Model(), guard={"save_repro": False})
    assert [path.name for path in folder.iterdir()] == ["finding.json"]
    result = gradguard("replay", folder, "--model", "program:Model")
    assert result.code == 2
    assert "save_repro=True" in result.err


def test_a_repro_is_two_files_and_records_the_run(program):
    folder = fail(program(source()).Model(), accumulate_grad_batches=2, gradient_clip_val=3.0)
    assert {path.name for path in folder.rglob("*")} == {"finding.json", "repro", "repro.json", "tensors.safetensors"}
    manifest = manifest_of(folder)
    assert [(step["batch_idx"], step["global_step"]) for step in manifest["steps"]] == [(2, 1), (3, 1)]
    assert manifest["trainer"]["gradient_clip_val"] == 3.0
    assert manifest["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert manifest["left_out"] == []


def test_saving_leaves_the_run_as_it_would_have_been(program):
    step = "self.calls += 1\nreturn self.net(self.norm(nn.functional.dropout(batch.log()))).square().mean()"
    model, ends = program(source(step, init="self.calls, self.norm = 0, nn.BatchNorm1d(4)")).Model, []
    for save_repro in (False, True):
        shutil.rmtree("reports", ignore_errors=True)
        torch.manual_seed(0)
        fail(module := model(), guard={"action": "skip", "save_repro": save_repro})
        ends.append([module.calls, module.state_dict(), torch.get_rng_state()])
    torch.testing.assert_close(ends[0], ends[1], rtol=0, atol=0)


def test_the_cap_holds_and_what_it_excludes_is_stated(program, gradguard):
    init = "self.base = nn.Linear(300, 300).requires_grad_(False)"
    folder = fail(program(source(init=init)).Model(), guard={"repro_megabytes": 0.1})
    assert sum(path.stat().st_size for path in (folder / "repro").iterdir()) < 0.1e6
    assert set(manifest_of(folder)["state"]["tensors"]) == {"net.weight", "net.bias"}
    assert "left out of the repro: the frozen weights" in gradguard("show", folder).out


def test_a_repro_with_no_room_for_its_batch_says_so(program, gradguard):
    folder = fail(program(source()).Model(), guard={"repro_megabytes": 0.001})
    result = gradguard("replay", folder, "--model", "program:Model")
    assert result.code == 2
    assert "lacks the batches" in result.err


def test_optimizer_state_is_stored_and_restored_for_a_fault_of_the_update(program, gradguard):
    data = positive()
    data[19] = 1e30
    init, optimizer = "self.gain = nn.Parameter(torch.ones(()))", "torch.optim.Adam(self.parameters())"
    step = "return self.net(batch).mean() + self.gain"
    folder = fail(program(source(step, init=init, optimizer=optimizer)).Model(), data)
    assert set(manifest_of(folder)["state"]["optimizers"][0]["state"]) == {"gain", "net.bias", "net.weight"}
    assert gradguard("replay", folder, "--model", "program:Model").code == 1


def test_only_the_newest_repros_are_kept(program):
    folders = [fail(program(source()).Model()) for _ in range(repro_files.MOST_KEPT + 1)]
    assert [(folder / "repro").exists() for folder in folders] == [False] + [True] * repro_files.MOST_KEPT
    assert all((folder / "finding.json").exists() for folder in folders)


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    with pytest.raises(ValueError, match="JSON"):
        repro_files.write(tmp_path, {"unwritable": float("nan")}, {"tensor": torch.ones(1)})
    assert list(tmp_path.iterdir()) == []


def edited(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("repro.json", lambda data: data[:100], "truncated or not JSON"),
        ("repro.json", lambda data: b'{"model": 1}', "not a GradGuard repro"),
        ("repro.json", edited(gradguard_repro=2), "upgrade the package"),
        ("repro.json", edited(steps="none"), "`steps` is missing or malformed"),
        ("repro.json", edited(steps=[{}]), "is missing or malformed"),
        ("repro.json", edited(trainer={}), "is missing or malformed"),
        ("tensors.safetensors", lambda data: data[:-9], "truncated"),
        ("tensors.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
    ],
)
def test_a_bad_file_gets_a_clear_error(gradguard, name, damage, message):
    path = Path(shutil.copytree(FROZEN, "copy"), "repro", name)
    path.write_bytes(damage(path.read_bytes()))
    result = gradguard("replay", "copy", "--model", "program:Model")
    assert result.code == 2
    assert message in result.err
    assert "Traceback" not in result.err


def test_files_of_format_1_still_open(program, gradguard):
    assert "error[nonfinite_forward]" in gradguard("show", FROZEN).out
    assert gradguard("report", FROZEN, "-o", "page.html").code == 0
    program(source())
    assert gradguard("replay", FROZEN, "--model", "program:Model").code == 1
    program(source(SAFE_LOG))
    assert gradguard("replay", FROZEN, "--model", "program:Model").code == 0
