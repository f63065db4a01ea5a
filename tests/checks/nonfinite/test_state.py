"""Poisoned weights, buffers, optimizer state and learning rates; spikes; and checkpoints."""

import math
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import (
    DEVICE,
    Model,
    adam,
    assert_untouched,
    batches,
    fit,
    has_related,
    is_finite,
    line_of,
    mse,
    normed,
)


def test_nan_weight_is_reported_before_the_first_update():
    model = Model(spare=nn.Linear(2, 2))
    model.spare.bias.data[0] = math.nan
    outcome = fit(model)
    finding = outcome.only("nonfinite_state", "error")
    assert finding.parameters == ("spare.bias",) and "before the first update" in finding.summary
    assert outcome.trainer.global_step == 0


def test_weight_that_the_first_forward_initialises_is_no_fault():
    def step(model, batch):
        if model.gain.isnan().any():
            model.gain.data.copy_(1 / batch[0].std())
        return mse(model, batch) * model.gain

    assert_untouched(lambda: Model(step, gain=nn.Parameter(torch.tensor(math.nan))))


def test_minus_inf_in_a_weight_is_a_mask():
    def step(model, batch):
        return (model.net(batch[0]) + model.prior).log_softmax(1)[:, 0].mean()

    assert_untouched(lambda: Model(step, adam, prior=nn.Parameter(torch.tensor([0.0, 1.0, -math.inf]))))


def test_infinite_class_weight_in_a_buffer_is_named():
    model = Model(lambda m, b: (m.net(b[0]) * m.weights[m.index]).mean())
    model.register_buffer("weights", 1 / torch.tensor([1.0, 2, 3, 0, 5, 6]))
    finding = fit(model).only("nonfinite_state")
    assert (finding.parameters, finding.batch_idx) == (("weights",), 3)


def test_gradient_that_adam_cannot_square_is_stopped_with_its_record():
    outcome = fit(Model(optimizers=adam), batches(8, spoil=6, value=1e11))
    finding = outcome.only("nonfinite_state")
    assert (finding.batch_idx, finding.samples) == (6, (2,)) and "`Adam` would overflow" in finding.summary
    assert finding.weights == "weights are intact: stopped before the update"


@pytest.mark.parametrize("factor", [math.nan, (-1) ** 0.9])
def test_learning_rate(factor):
    def optimizers(model):
        optimizer = adam(model)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0 if step < 4 else factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    outcome = fit(Model(optimizers=optimizers))
    assert outcome.only("nonfinite_state").batch_idx == 4 and is_finite(outcome.model)


def test_own_optimizer_that_divides_by_a_zero_norm():
    class Normalised(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.01 * parameter.grad / parameter.grad.norm()

    data = batches(8)
    data[5][0].zero_()
    finding = fit(Model(optimizers=lambda m: Normalised(m.parameters())), data).only("nonfinite_state")
    assert (finding.batch_idx, finding.parameters) == (5, ("net.weight",))


def test_side_effect_on_a_buffer_is_named_and_taken_back():
    def step(model, batch):
        chosen = batch[0][batch[1][:, 0] < 100]
        model.centre = 0.9 * model.centre + 0.1 * chosen.mean(0)  # origin
        return mse(model, (batch[0], batch[1].tanh()))

    model, data = Model(step), batches(8)
    model.register_buffer("centre", torch.zeros(4))
    data[5][1] += 1000
    finding = fit(model, data).located("nonfinite_state", "error")
    assert (finding.batch_idx, finding.parameters) == (5, ("centre",)) and is_finite(model)


def test_buffer_poisoned_by_a_hook_after_the_step():
    class Averaging(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.average.lerp_(1 / batch[0].abs().min(), 0.1)  # origin

    model = Averaging()
    model.register_buffer("average", torch.zeros(()))
    finding = fit(model, batches(8, spoil=5, value=0.0)).located("nonfinite_state")
    assert finding.batch_idx == 5 and is_finite(model)


@pytest.mark.parametrize("where", ["callback", "step"])
def test_weight_poisoned_by_a_side_effect(where):
    def project(model, index):
        model.net.weight.data.div_(float(index != 5))  # origin

    class Projecting(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            project(model, batch_idx)

    def step(model, batch):
        if where == "step":
            project(model, model.index)
        return mse(model, batch)

    outcome = fit(Model(step), batches(8), callbacks=[Projecting()] * (where == "callback"))
    finding = outcome.located("nonfinite_state")
    assert (finding.batch_idx, finding.parameters) == (5, ("net.weight",))


def test_codebook_that_is_poisoned_after_its_use_is_blamed_on_that_step():
    def step(model, batch):
        loss = mse(model, batch) + (model.net(batch[0]) - model.code).square().mean()
        chosen = batch[1][batch[0][:, 0] < 50]
        model.code.data = 0.9 * model.code.data + 0.1 * chosen.mean()  # origin
        return loss

    data = batches(8)
    data[5][0][:, 0] = 60
    model = Model(step, adam, code=nn.Parameter(torch.zeros(1), requires_grad=False))
    assert fit(model, data).located("nonfinite_state").batch_idx == 5


def test_buffers_that_are_reset_to_infinity_or_nan_are_no_fault():
    class Resetting(Model):
        def on_train_epoch_start(self):
            self.lowest.fill_(math.inf)
            self.unmeasured.fill_(math.nan)

    def step(model, batch):
        if model.index > 1:
            model.lowest.copy_(model.lowest.minimum(batch[0].min()))
            model.unmeasured.zero_()
        if model.index == 4:
            model.lowest.fill_(math.inf)
        return mse(model, batch)

    def build():
        model = Resetting(step)
        model.register_buffer("lowest", torch.zeros(()))
        model.register_buffer("unmeasured", torch.zeros(3))
        return model

    assert_untouched(build, max_epochs=3)


def test_lazy_batch_norm_poisoned_in_its_first_step_is_reset():
    outcome = fit(Model(net=nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(1))), batches(spoil=0))
    outcome.only("nonfinite_input")
    assert is_finite(outcome.model)


class Poisoner(L.Callback):
    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            model.spare.weight.data[0] = math.nan


@pytest.mark.parametrize("action", ["raise", "warn"])
@pytest.mark.parametrize(
    "saving",
    [
        {"filename": "model", "enable_version_counter": False},
        {"filename": "model", "enable_version_counter": False, "save_weights_only": True},
        {"save_last": True},
        {"save_last": "link"},
    ],
)
def test_poisoned_checkpoint_never_replaces_a_good_one(action, saving):
    callbacks = [Poisoner(), ModelCheckpoint("saved", **saving)]
    model = Model(spare=nn.Linear(2, 2))
    outcome = fit(model, guard=GradGuard(action), callbacks=callbacks, enable_checkpointing=True, max_epochs=3)
    finding = outcome.only("nonfinite_state")
    assert isinstance(outcome.error, GradGuardError) == (action == "raise")
    good = {"model.ckpt"} if "filename" in saving else {"last.ckpt", "epoch=0-step=6.ckpt"}
    for name in good:
        assert torch.load(Path("saved", name))["state_dict"]["spare.weight"].isfinite().all()
    assert any(name in finding.evidence["checkpoint"] for name in good)
    assert {path.name for path in Path("saved").glob("*.ckpt")} == good


def is_sound(path):
    return bool(torch.load(path)["state_dict"]["spare.weight"].isfinite().all())


def poisoned_fit(*callbacks, action="warn", step=mse, **options):
    """The weights are sound at the end of the first epoch, and poisoned from the second on."""
    model, options = Model(step, spare=nn.Linear(2, 2)), {"enable_checkpointing": True, "max_epochs": 4} | options
    return fit(model, guard=GradGuard(action), callbacks=[Poisoner(), *callbacks], **options)


def improving(model, batch):
    model.log("score", -float(model.global_step))
    return mse(model, batch)


@pytest.mark.parametrize(
    ("saving", "set_aside"),
    [
        ({"save_last": True}, 2),
        ({"save_last": "link"}, 1),
        ({"save_last": True, "monitor": "score"}, 2),
        ({"save_last": True, "monitor": "score", "save_top_k": 2}, 3),
        ({"save_last": True, "save_top_k": -1}, 4),
    ],
)
def test_best_and_last_stay_sound_while_poisoned_files_rotate(saving, set_aside):
    saver = ModelCheckpoint("saved", **saving)
    assert poisoned_fit(saver, step=improving).error is None
    assert Path(saver.best_model_path).name == "epoch=0-step=6.ckpt" and is_sound(saver.best_model_path)
    assert is_sound(saver.last_model_path) and all(map(is_sound, saver.best_k_models))
    assert "monitor" not in saving or saver.best_model_score == -5
    assert [is_sound(path) for path in Path("saved").glob("*.ckpt.poisoned")] == [False] * set_aside


def test_first_checkpoint_is_set_aside_too(capsys):
    saver = ModelCheckpoint("saved", save_last=True, every_n_epochs=2)
    poisoned_fit(saver, max_epochs=2)
    assert {path.name for path in Path("saved").iterdir()} == {"epoch=1-step=12.ckpt.poisoned", "last.ckpt.poisoned"}
    assert saver.best_model_path == saver.last_model_path == ""
    assert capsys.readouterr().err.count("is written as") == 1


@pytest.mark.parametrize("action", ["raise", "warn"])
def test_resuming_from_last_takes_the_sound_file(action):
    saving = {"save_on_exception": True} if hasattr(ModelCheckpoint(), "save_on_exception") else {}
    poisoned_fit(ModelCheckpoint("saved", save_last=True, **saving), action=action)
    options = {"callbacks": [ModelCheckpoint("saved", save_last=True)], "enable_checkpointing": True, "max_epochs": 2}
    resumed = fit(Model(spare=nn.Linear(2, 2)), ckpt_path="last", **options)
    resumed.assert_silent()
    assert Path(resumed.trainer.ckpt_path).name == "last.ckpt"


def test_requeued_job_resumes_from_the_last_sound_file():
    class Requeuer(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.save_checkpoint(Path(f"hpc_ckpt_{trainer.current_epoch + 1}.ckpt"))

    poisoned_fit(Requeuer(), enable_checkpointing=False, max_epochs=2)
    assert len(list(Path().glob("*.poisoned"))) == 1
    resumed = fit(Model(spare=nn.Linear(2, 2)), ckpt_path="hpc", max_epochs=2)
    resumed.assert_silent()
    assert Path(resumed.trainer.ckpt_path).name == "hpc_ckpt_1.ckpt"


def test_poison_that_nothing_reads_is_found_at_the_end():
    outcome = fit(Model(spare=nn.Linear(2, 2)), callbacks=[Poisoner()], max_epochs=2)
    assert outcome.only("nonfinite_state").origin is None and isinstance(outcome.error, GradGuardError)


def test_spike_is_a_warning_that_names_the_rows():
    outcome = fit(Model(), batches(50, spoil=40, value=300.0), gradient_clip_val=1.0)
    finding = outcome.only("gradient_spike", "warning")
    assert (finding.batch_idx, finding.samples, outcome.error) == (40, (2,), None)


def test_spike_names_its_micro_batch():
    outcome = fit(Model(), batches(100, spoil=91, value=300.0), gradient_clip_val=1.0, accumulate_grad_batches=3)
    assert outcome.only("gradient_spike").batch_idx == 91


def test_divergence_that_grows_step_by_step_is_a_spike():
    model = Model(lambda m, b: mse(m, b) * 3.0 ** max(0, m.index - 30))
    assert 30 < fit(model, batches(40), gradient_clip_val=1.0).only("gradient_spike").batch_idx < 37


def test_heavy_tails_and_unfreezing_are_no_spikes():
    def step(model, batch):
        model.late.requires_grad_(model.index >= 40)
        return mse(model, batch) * (200 if model.index % 9 == 8 else 1) + 1e6 * model.late.sum()

    fit(Model(step, late=nn.Parameter(torch.zeros(1))), batches(70), gradient_clip_val=0.1).assert_silent()


def test_overflowing_norm_with_clipping_is_no_fault():
    assert_untouched(lambda: Model(lambda m, b: mse(m, b) * 1e25, net=normed()), gradient_clip_val=1.0)


def test_finite_buffers_whose_joint_norm_overflows_are_no_alarm():
    def build():
        model = Model(net=normed())
        model.register_buffer("best", torch.full((3,), torch.finfo().max))
        model.register_buffer("table", torch.full((9,), 6e4, dtype=torch.float16))
        model.register_buffer("wide", torch.full((2,), 1e300, dtype=torch.float64))
        model.register_buffer("nothing", torch.zeros(0))
        return model

    assert not assert_untouched(build, batches(8)).guard.findings


def on_its_own_line(t, a, b):
    t.lerp_(
        a / b,  # origin
        0.1,
    )


def in_two_statements(t, a, b):
    t.mul_(0.9)
    t.add_(a / b, alpha=0.1)  # origin


def augmented(t, a, b):
    t += a / b  # origin


def inside_try(t, a, b):
    try:
        t.lerp_(a / b, 0.1)  # origin
    except RuntimeError:
        t.zero_()


def computed_first(t, a, b):
    mean = a / b  # related
    t.lerp_(mean, 0.1)  # origin


# Each write, and what is underlined.
WRITES = {
    "lerp_": (lambda t, a, b: t.lerp_(a / b, 0.1), "a / b"),  # origin
    "chain": (lambda t, a, b: t.mul_(0.9).add_(a / b, alpha=0.1), "a / b"),  # origin
    "copy_": (lambda t, a, b: t.copy_(0.9 * t + 0.1 * (a / b)), "a / b"),  # origin
    "foreach": (lambda t, a, b: torch._foreach_lerp_([a.clone(), t], [a, a / b], 0.1), "a / b"),  # origin
    "addcdiv_": (lambda t, a, b: t.addcdiv_(a, b), "t.addcdiv_(a, b)"),  # origin
    "own line": (on_its_own_line, "a / b"),
    "two statements": (in_two_statements, "a / b"),
    "+=": (augmented, "a / b"),
    "try": (inside_try, "a / b"),
    "computed first": (computed_first, "t.lerp_(mean, 0.1)"),
}


class RunningMean(Model):
    """Keeps the mean target of the rows that it selects. Batch 5 has none."""

    def __init__(self, write, target, in_hook, is_read=True):
        super().__init__(RunningMean.run)
        self.write, self.target, self.in_hook, self.is_read = write, target, in_hook, is_read
        if target == "buffer":
            self.register_buffer("average", torch.zeros(1))
        elif target == "attribute":
            self.average = torch.zeros(1, device=DEVICE)
        else:
            self.average = nn.Parameter(torch.zeros(1), requires_grad=False)

    def run(self, batch):
        loss = mse(self, (batch[0].tanh(), batch[1] + (self.average if self.is_read else 0)))
        if not self.in_hook:
            self.store(batch)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.in_hook:
            self.store(batch)

    @torch.no_grad()
    def store(self, batch):
        chosen = batch[0][:, :1] < 50
        self.write(
            self.average.data if self.target == "data" else self.average, (batch[1] * chosen).sum(0), chosen.sum()
        )


def with_an_empty_selection():
    data = batches(8)
    data[5][0][:, 0] = 60
    return data


def underlined(span):
    return line_of(span)[span.column - 1 : span.end_column - 1]


@pytest.mark.parametrize("form", WRITES)
@pytest.mark.parametrize(
    ("target", "in_hook"),
    [("buffer", False), ("buffer", True), ("parameter", False), ("parameter", True), ("data", False), ("data", True)],
)
def test_division_in_the_argument_of_a_write_is_underlined(form, target, in_hook):
    write, text = WRITES[form]
    model = RunningMean(write, target, in_hook, is_read=target != "buffer")
    finding = fit(model, with_an_empty_selection()).located("nonfinite_state")
    assert (underlined(finding.origin), finding.batch_idx, finding.certainty) == (text, 5, "reproduced")
    assert "keep the divisor away from zero" in finding.help and has_related(finding) == (form == "computed first")


@pytest.mark.parametrize("form", [form for form in WRITES if form not in ("computed first", "foreach")])
def test_division_in_the_argument_of_a_write_to_an_activation(form):
    write, text = WRITES[form]

    def step(model, batch):
        hidden = model.net(batch[0].tanh()).mean(0)
        write(hidden, batch[1].sum(0), (batch[0][:, 0] < 50).sum())
        return hidden.sum()

    assert underlined(fit(Model(step), with_an_empty_selection()).located("nonfinite_forward").origin) == text


def test_average_that_no_step_reads_gets_its_statement_and_no_guess_at_the_batch():
    model = RunningMean(WRITES["chain"][0], "parameter", in_hook=True, is_read=False)
    finding = fit(model, with_an_empty_selection()).located("nonfinite_state")
    assert underlined(finding.origin) == "t.mul_(0.9).add_(a / b, alpha=0.1)" and finding.certainty == "observed"
    assert finding.batch_idx == 7 and any("last known to be finite" in note for note in finding.notes)


@pytest.mark.parametrize("form", WRITES)
@pytest.mark.parametrize(("target", "in_hook"), [("buffer", True), ("attribute", False), ("attribute", True)])
def test_division_whose_result_reaches_the_next_batchs_loss(form, target, in_hook):
    write, text = WRITES[form]
    finding = fit(RunningMean(write, target, in_hook), with_an_empty_selection()).located("nonfinite_state")
    assert (underlined(finding.origin), finding.batch_idx) == (text, 6) and "it was written in batch 5" in finding.notes
