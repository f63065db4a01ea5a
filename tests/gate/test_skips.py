"""`action="skip"`: a dropped update leaves no mark, within a budget that survives a checkpoint."""

import gc
import math
import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import (
    FIXED_SCALE,
    Model,
    batches,
    fit,
    fp16,
    is_finite,
    mse,
    normed,
    one_each,
    reports,
    scheduled,
    state_of,
)


def seeded(build, data, guard, **options):
    torch.manual_seed(0)
    return fit(build(), data, guard, **options)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("kind", ["fused", "foreach"])
@pytest.mark.parametrize(("cls", "extra"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})])
@pytest.mark.parametrize("at", [0, 3])
def test_run_ends_as_if_the_batch_had_not_come(half, kind, cls, extra, at):
    def run(data, guard):
        options = fp16(**FIXED_SCALE) if half else {"gradient_clip_val": 0.5}
        optimizers = scheduled(cls, weight_decay=0.1, **extra, **{kind: True})
        return seeded(lambda: Model(optimizers=optimizers, net=normed()), data, guard, **options)

    data = batches(spoil=at)
    skipped, never_seen = run(data, GradGuard("skip", hold_scheduler=True)), run(data[:at] + data[at + 1 :], False)
    assert "skipped" in skipped.only("nonfinite_input").weights and skipped.error is None
    assert state_of(skipped) == state_of(never_seen)
    assert skipped.trainer.global_step == 6


def test_whole_accumulation_window_is_dropped():
    data, build = batches(9, spoil=4), lambda: Model(net=normed())
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    skipped = seeded(build, data, GradGuard("skip"), **options)
    assert state_of(skipped) == state_of(seeded(build, data[:3] + data[6:], False, **options))


def test_scheduler_advances_unless_it_is_held():
    outcome = fit(Model(optimizers=scheduled(torch.optim.SGD)), batches(spoil=3), GradGuard("skip"))
    assert outcome.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 6


def test_manual_batch_is_dropped_for_every_later_optimizer_too():
    def step(model, batch):
        first, second = model.optimizers()
        for optimizer, loss in (
            (first, lambda: mse(model, batch)),
            (second, lambda: model.other(batch[1]).square().mean()),
        ):
            optimizer.zero_grad()
            model.manual_backward(loss())
            optimizer.step()

    def build():
        return Model(
            step, one_each("net", "other"), manual=True, other=nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
        )

    data = batches(spoil=3)
    assert state_of(seeded(build, data, GradGuard("skip"))) == state_of(seeded(build, data[:3] + data[4:], False))


def test_lbfgs():
    data, build = batches(spoil=3), lambda: Model(optimizers=lambda m: torch.optim.LBFGS(m.parameters(), max_iter=3))
    assert state_of(seeded(build, data, GradGuard("skip"))) == state_of(seeded(build, data[:3] + data[4:], False))


def test_spikes_are_skipped_only_on_request():
    data = batches(45, spoil=40, value=300.0)
    never_seen = state_of(seeded(Model, data[:40] + data[41:], False))
    assert state_of(seeded(Model, data, GradGuard("skip", skip_spikes=True))) == never_seen
    assert state_of(seeded(Model, data, GradGuard("skip"))) != never_seen


def test_fault_that_no_skip_can_cure_still_raises():
    model = Model()
    model.net.bias.data[0] = math.nan
    assert isinstance(fit(model, guard=GradGuard("skip")).error, GradGuardError)


@pytest.mark.parametrize(
    ("budget", "spoil", "stops_at", "reason"),
    [
        ({"max_consecutive_skips": 3}, range(2, 20), 5, "3 steps in a row"),
        ({"max_skip_share": 0.04}, range(0, 20, 2), 8, "4 of the last 8 steps"),
    ],
)
def test_past_the_budget_the_run_stops_and_says_why(budget, spoil, stops_at, reason):
    outcome = fit(Model(), batches(20, spoil=spoil), GradGuard("skip", **budget))
    finding = outcome.error.finding
    assert finding.batch_idx == stops_at and reason in finding.notes[-1] and is_finite(outcome.model)


def test_small_share_is_taken_over_a_longer_window():
    outcome = fit(Model(), batches(330, spoil=[10, 220, 320]), GradGuard("skip", max_skip_share=0.005))
    assert outcome.error.finding.batch_idx == 320 and "allows in 200" in outcome.error.finding.notes[-1]


def test_two_causes_are_each_diagnosed_once_and_counted(capsys):
    def step(model, batch):
        return mse(model, batch) / float(model.index % 10 != 7)

    outcome = fit(Model(step), batches(40, spoil=range(2, 40, 10)), GradGuard("skip"))
    assert [finding.kind for finding in outcome.alarms] == ["nonfinite_input", "nonfinite_forward"]
    printed = capsys.readouterr().err
    assert "skipped 8 optimizer steps" in printed and "4  nonfinite_input in batch[0]" in printed


@pytest.mark.slow
def test_ten_thousand_bad_batches_fill_neither_disk_nor_log_nor_memory(capsys):
    sizes = []

    def measure(trainer, *_):
        if trainer.global_step in (5000, 9999):
            gc.collect()
            sys._clear_type_cache()  # it is bounded, but fills slowly
            sizes.append(sys.getallocatedblocks())

    guard = GradGuard("skip", max_consecutive_skips="1e4", max_skip_share=1)
    outcome = fit(Model(), batches(1, spoil=0) * 10_000, guard, [LambdaCallback(on_train_batch_end=measure)])
    printed = capsys.readouterr().err
    assert outcome.error is None and "skipped 10000 optimizer steps" in printed
    assert len(reports()) == len(guard.findings) == 1 and len(printed) < 3000
    assert sizes[1] - sizes[0] < 1000  # one object kept for each batch would make it 5,000


def test_counters_and_baselines_resume_from_a_checkpoint_that_needs_no_package(capsys):
    first = fit(Model(), batches(30, spoil=4), GradGuard("skip"), gradient_clip_val=1.0)
    first.trainer.save_checkpoint("run.ckpt")
    without = "import sys, torch; sys.modules['lightning_gradguard'] = None; torch.load('run.ckpt', weights_only=True)"
    subprocess.run([sys.executable, "-c", without], check=True)

    data = batches(30, spoil=5)
    data[1][0][2] = 300  # too early in a new run to have a baseline of its own
    resumed = fit(Model(), data, GradGuard("skip"), ckpt_path="run.ckpt", max_epochs=2, gradient_clip_val=1.0)
    assert [finding.kind for finding in resumed.alarms] == ["gradient_spike", "nonfinite_input"]
    assert "skipped 2 optimizer steps" in capsys.readouterr().err


VERSION_1 = {
    "version": 1,
    "baselines": {"0": {"recent": [2.0] * 30, "highest": 2.0, "members": 2}},
    "overflows": {"0": {"skipped": 3, "in_a_row": 0, "working_scale": 512.0, "since_test": 7}},
    "skips": {"by_cause": {"nonfinite_input in batch[0]": 2}, "recent": [True, False, True], "in_a_row": 1},
    "both_skipped": 1,
}


def test_stored_state_of_version_1_opens_whole():
    fit(Model()).trainer.save_checkpoint("run.ckpt")
    torch.save(torch.load("run.ckpt") | {"gradguard": VERSION_1}, "run.ckpt")
    save = LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.save_checkpoint("again.ckpt"))
    fit(Model(), callbacks=[save], ckpt_path="run.ckpt", max_epochs=2).assert_silent()
    assert torch.load("again.ckpt")["gradguard"] == VERSION_1
