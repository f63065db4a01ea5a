"""`rewind=True` in one process: what it wins back, what it leaves alone, and what it says."""

import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_gradguard import GradGuard, GradGuardError
from lightning_gradguard.cli import main
from lightning_gradguard.support import host_memory
from tests.checks.programs import Classifier, Regressor, data, each_step, loader_of, mlp, records
from tests.checks.rewind.programs import BATCHES, BLOW_UPS, HEALTHY, clean, quality
from tests.harness import column, fit, is_finite, state_of, twice

SAVING = {"enable_checkpointing": True}


def run(program, is_broken, guard):
    torch.manual_seed(0)
    model, batches, options = program(is_broken)
    return fit(model, batches, guard, **options)


def rewinds(outcome):
    assert "internal_error" not in [finding.kind for finding in outcome.alarms], outcome.describe()
    return [finding for finding in outcome.guard.findings if finding.kind == "rewind"]


@pytest.mark.parametrize("program", BLOW_UPS)
def test_blow_up_is_won_back(program):
    fixed, broken = (quality(run(program, is_broken, False).model) for is_broken in (False, True))
    outcome = run(program, True, GradGuard(rewind=True))
    worst = min(broken if math.isfinite(broken) else math.inf, quality(program(False)[0]))
    assert worst > 1.5 * fixed
    assert outcome.error is None and rewinds(outcome), outcome.describe()
    assert worst - quality(outcome.model) > 0.8 * (worst - fixed)


@pytest.mark.parametrize("program", BLOW_UPS)
def test_twin_of_a_blow_up_is_untouched(program):
    assert state_of(run(program, False, GradGuard(rewind=True))) == state_of(run(program, False, False))


@pytest.mark.parametrize("build", HEALTHY)
def test_loss_that_jumps_for_a_reason_is_left_alone(build):
    plain, guarded = twice(build, loader_of(*clean()), GradGuard(rewind=True))
    assert guarded.error is None and not rewinds(guarded)
    assert (state_of(guarded), guarded.random_state) == (state_of(plain), plain.random_state)


def with_a_burst(batches=160, start=100, end=112):
    x, label, y = records(16 * batches)
    y[16 * start : 16 * end] *= -2
    return loader_of(x, label, y)


def test_state_is_put_back_bit_for_bit_and_the_finding_says_from_where():
    states = {}

    def note(trainer, model, *_):
        moments = [state["momentum_buffer"] for state in trainer.optimizers[0].state.values()]
        states[trainer.global_step] = [tensor.tolist() for tensor in (*model.parameters(), *moments)]

    options = {"logger": CSVLogger("."), "log_every_n_steps": 10}
    guard = GradGuard(rewind=True, log_statistics=True, report_dir="reports")
    outcome = fit(Regressor(), with_a_burst(), guard, [LambdaCallback(on_train_batch_start=note)], **options)
    (finding,) = rewinds(outcome)
    start, to = (finding.evidence["rewound"][key] for key in ("from", "to"))
    assert to <= 100 < start and states[start] == states[to] != states[start - 1]
    assert [record["index"] for record in finding.records] == list(range(16 * to, 16 * start))
    assert outcome.trainer.global_step == 160 and finding.evidence["rate"] == "0.01"
    assert (column("gradguard/rewinds")[0], column("gradguard/rewinds")[-1]) == (0, 1)
    assert main(["report", "reports", "-o", "page.html"]) == 0
    page = Path("page.html").read_text()
    assert 'class="rule rewind"' in page and "Learning rate" in page


class WarmedUpTooFar(Regressor):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1, momentum=0.9)
        return each_step(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 800))


def test_rate_is_capped_when_it_happens_again_and_the_cap_survives_a_resume():
    assert not is_finite(fit(WarmedUpTooFar(), data(BATCHES), False).model)
    outcome = fit(WarmedUpTooFar(), data(BATCHES), GradGuard(rewind=True), [ModelCheckpoint(".", "end")], **SAVING)
    assert outcome.error is None and "at most" in rewinds(outcome)[1].evidence["rate"], outcome.describe()
    assert outcome.trainer.optimizers[0].param_groups[0]["lr"] == (BATCHES + 1) / 800  # the schedule's own
    assert quality(outcome.model) < 0.5
    resumed = fit(WarmedUpTooFar(), data(50), GradGuard(rewind=True), ckpt_path="end.ckpt", max_epochs=2)
    assert resumed.error is None and not rewinds(resumed) and quality(resumed.model) < 0.5


def test_cause_that_no_rewind_cures_ends_in_an_error():
    class Scrambled(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx >= 60:
                self.net[-1].weight.data.normal_(std=10)

    outcome = fit(Scrambled(), data(BATCHES), GradGuard(rewind=True))
    assert isinstance(outcome.error, GradGuardError) and outcome.error.finding.kind == "rewind"
    assert [finding.severity for finding in rewinds(outcome)] == ["warning"] * 10 + ["error"]


def test_early_stopping_waits_for_the_verdict():
    class Validated(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("score", self.loss(batch))

    def train(guard):
        torch.manual_seed(0)
        stopping = [EarlyStopping("score", patience=100, divergence_threshold=8)]
        options = {"validation": data(2, seed=2), "val_check_interval": 55}
        return fit(Validated(), with_a_burst(200, 100, 120), guard, stopping, **options)

    assert train(False).trainer.global_step == 110
    outcome = train(GradGuard(rewind=True))
    assert outcome.trainer.global_step == 200 and quality(outcome.model) < 0.2


def test_checkpoint_of_the_damaged_weights_is_written_again():
    saver = ModelCheckpoint("saved", every_n_train_steps=104, save_last=True)
    (finding,) = rewinds(fit(Regressor(), with_a_burst(), GradGuard(rewind=True), [saver], **SAVING))
    files = list(Path("saved").iterdir())
    assert finding.global_step > 104 and len(files) == 2
    for path in files:
        assert quality(Regressor.load_from_checkpoint(path)) < 0.2


def test_lone_nan_is_dropped_and_costs_no_progress():
    x, label, y = records(16 * 60)
    x[16 * 40] = torch.nan
    outcome = fit(Regressor(), loader_of(x, label, y), GradGuard(rewind=True))
    assert outcome.error is None and not rewinds(outcome) and is_finite(outcome.model)
    assert outcome.only("nonfinite_input") and outcome.trainer.global_step == 60


def test_fault_of_the_first_update_stops_the_run():
    x, label, y = records(16 * 3)
    outcome = fit(Regressor(), loader_of(x * torch.nan, label, y), GradGuard(rewind=True))
    assert isinstance(outcome.error, GradGuardError) and outcome.only("nonfinite_input")


def test_copies_that_a_container_has_no_room_for_are_declined_at_the_start(tmp_path, monkeypatch, capsys):
    (group := tmp_path / "job").mkdir()
    (group / "memory.max").write_text("1010000\n")
    (group / "memory.stat").write_text("anon 1000000\nfile 0\n")
    (tmp_path / "membership").write_text("0::/job/task\n")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
    outcome = fit(Regressor(), with_a_burst(), GradGuard(rewind=True))
    assert outcome.error is None and not rewinds(outcome)
    assert "`rewind=True` is off: two copies of the state" in capsys.readouterr().err


def test_several_optimizers_are_told_what_is_left_out(capsys):
    class Two(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.other = False, mlp(1)

        def training_step(self, batch, batch_idx):
            for optimizer, net in zip(self.optimizers(), (self.net, self.other), strict=True):
                optimizer.zero_grad()
                self.manual_backward((net(batch[0]) - batch[2]).square().mean())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(net.parameters()) for net in (self.net, self.other)]

    fit(Two(), data(3), GradGuard(rewind=True)).assert_silent()
    assert "acts only on a NaN, a divergence or a poisoned state" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rewind": True, "action": "warn"}, "only reports"),
        ({"rewind": True, "ignore": "rewind"}, "it is ignored"),
        ({"stop_on": "divergance"}, "divergence"),
        ({"stop_on": [True]}, "kinds of finding"),
        ({"stop_on": "divergence", "ignore": "divergence"}, "it is ignored"),
    ],
)
def test_options_that_cannot_work_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        GradGuard(**options)
