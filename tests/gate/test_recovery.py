"""A skip leaves no NaN in what is logged, passes an argument check, and is listed. A stop raises nothing."""

import optuna
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuard, GradGuardError
from lightning_gradguard.cli import main
from tests.harness import Model, batches, fit, fp16, is_finite, mse, normed, one_each, skipped, state_of


class Logging(Model):
    def __init__(self, manual):
        super().__init__(manual=manual)
        self.error = torchmetrics.MeanSquaredError()
        self.rank = torchmetrics.CatMetric(nan_strategy=0.0)
        self.group = torchmetrics.MetricCollection(
            {"a": torchmetrics.MeanAbsoluteError(), "b": torchmetrics.MeanAbsoluteError()}
        )

    def training_step(self, batch, batch_idx):
        prediction = self.net(batch[0])
        loss = (prediction - batch[1]).square().mean()
        self.error(prediction, batch[1])
        self.group.update(prediction, batch[1])
        self.rank.update(loss.detach())
        self.log_dict({"mean": loss, "error": self.error, **self.group}, on_step=False, on_epoch=True)
        self.log("most", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("last", loss)
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("late", outputs["loss"], on_step=False, on_epoch=True)


@pytest.mark.parametrize(("manual", "window"), [(False, 1), (False, 2), (True, 1)])
@pytest.mark.parametrize("bad", [0, 3, 5])
def test_logged_values_and_metrics_are_those_of_a_run_without_the_batch(manual, window, bad):
    def run(data, guard):
        torch.manual_seed(0)
        stopper = EarlyStopping("mean", patience=9)
        outcome = fit(Logging(manual), data, guard, [stopper], max_epochs=3, accumulate_grad_batches=window)
        assert outcome.error is None and outcome.trainer.current_epoch == 3, outcome.describe()
        metrics = outcome.trainer.callback_metrics | {"rank": outcome.model.rank.compute()}
        return {name: value.tolist() for name, value in metrics.items()}

    without = [batch for index, batch in enumerate(batches()) if index // window != bad // window]
    assert run(batches(spoil=bad), GradGuard("skip", max_skip_share=1)) == run(without, False)


def likelihood(model, batch):
    return -Normal(model.net(batch[0]), 1.0).log_prob(batch[1]).mean()


def asserting(model, batch):
    prediction = model.net(batch[0])
    assert not prediction.isnan().any()
    return (prediction - batch[1]).square().mean()


def swapping(model, batch):
    loss = mse(model, batch)
    return loss if loss.isfinite() else torch.tensor(1e9, device=model.device)


@pytest.mark.parametrize("step", [likelihood, asserting, swapping])
@pytest.mark.parametrize("window", [1, 2])
def test_record_that_makes_a_check_raise_is_skipped_exactly(step, window):
    def run(data, guard):
        torch.manual_seed(0)
        return fit(Model(step, net=normed()), data, guard, accumulate_grad_batches=window)

    outcome = run(batches(8, spoil=[2, 5]), GradGuard("skip"))
    without = [batch for index, batch in enumerate(batches(8)) if index // window not in (2 // window, 5 // window)]
    assert outcome.error is None and state_of(outcome) == state_of(run(without, False)), outcome.describe()
    assert outcome.only("nonfinite_input").samples == (2,) and "skipped" in outcome.alarms[0].weights
    assert [entry["batch_idx"] for entry in skipped()] == [2, 5]


def test_record_that_makes_a_check_raise_is_skipped_under_a_scaler():
    outcome = fit(Model(likelihood), batches(spoil=2), GradGuard("skip"), **fp16(init_scale=4.0))
    assert outcome.error is None and outcome.only("nonfinite_input") and is_finite(outcome.model)


def test_record_that_makes_a_check_raise_is_skipped_in_a_toggled_manual_step():
    def step(model, batch):
        for optimizer, net in zip(model.optimizers(), (model.net, model.critic), strict=True):
            model.toggle_optimizer(optimizer)
            model.manual_backward(-Normal(net(batch[0]), 1.0).log_prob(batch[1]).mean())
            optimizer.step()
            optimizer.zero_grad()
            model.untoggle_optimizer(optimizer)

    def run(data, guard):
        torch.manual_seed(0)
        return fit(Model(step, one_each("net", "critic"), manual=True, critic=normed()), data, guard)

    outcome, data = run(batches(spoil=2), GradGuard("skip")), batches()
    assert outcome.error is None and state_of(outcome) == state_of(run(data[:2] + data[3:], False))
    assert outcome.only("nonfinite_input").batch_idx == skipped()[0]["batch_idx"] == 2


def made_in_the_step(model, batch):
    return -Normal(model.net(batch[0] / (model.index != 2)) * 0, 1.0).log_prob(batch[1]).mean()


def unrelated(model, batch):
    if model.index == 2:
        raise ValueError("of the user's own")
    return mse(model, batch)


def raises_anyway(model, batch):
    return likelihood(model, batch) + (Normal(0.0, -1.0).mean if model.index == 2 else 0)


@pytest.mark.parametrize(
    ("step", "spoil", "options"),
    [
        (made_in_the_step, None, {}),
        (unrelated, 2, {}),
        (raises_anyway, 2, {}),
        (likelihood, [1, 2], {"max_consecutive_skips": 1}),
        (likelihood, 2, {"replay": False}),
    ],
)
def test_every_other_exception_stays_the_users(step, spoil, options):
    outcome = fit(Model(step), batches(spoil=spoil), GradGuard("skip", **options))
    assert type(outcome.error) is ValueError and is_finite(outcome.model) and outcome.model.index == 2


def logarithm(model, batch):
    return model.net(batch[0].log()).square().mean()


def root(model, batch):
    return (model.net(batch[0]) * batch[0][:, :1]).abs().sqrt().mean()


@pytest.mark.parametrize(("step", "value"), [(logarithm, torch.nan), (logarithm, -1.0), (root, 0.0)])
@pytest.mark.parametrize("window", [1, 4])
def test_one_pass_lists_every_bad_record(step, value, window, capsys):
    values, bad = torch.rand(800, 4) + 0.1, [17, 18, 30, 143, 300, 301, 520, 611, 790]
    values[bad, 0] = value
    guard, loader = GradGuard("skip", report_dir="found", max_skip_share=1), DataLoader(TensorDataset(values), 8)
    assert fit(Model(step), loader, guard, max_epochs=2, accumulate_grad_batches=window).error is None
    assert [record["index"] for entry in skipped() for record in entry["records"]] == bad * 2
    assert "by record: gradguard show found" in capsys.readouterr().err
    assert main(["show", "found"]) == 0
    shown = capsys.readouterr().out
    assert "14 skipped batches in found, with 9 records" in shown and "2  `train_dataloader.dataset[520]`: " in shown


def test_nan_that_marks_a_missing_value_is_not_listed():
    def step(model, batch):
        known = batch[1].isfinite()
        return (model.net(batch[0])[known] - batch[1][known]).square().mean()

    x, y = torch.rand(80, 4), torch.rand(80, 1)
    x[[3, 20, 45], 0], y[::7] = torch.nan, torch.nan
    fit(Model(step), DataLoader(TensorDataset(x, y), 8), GradGuard("skip"))
    assert [record["index"] for entry in skipped() for record in entry["records"]] == [3, 20, 45]


def test_skip_with_no_record_is_listed_and_a_damaged_line_is_named(capsys):
    model = Model(lambda model, batch: mse(model, batch) * (torch.nan if model.index in (1, 4) else 1))
    fit(model, guard=GradGuard("skip", report_dir="found"))
    with open("found/skipped.jsonl", "a") as file:
        file.write('{"schema": 1, "glo')
    assert main(["show", "found/skipped.jsonl"]) == 2
    shown = capsys.readouterr()
    assert "no record known: nonfinite_forward at" in shown.out and "steps 1 and 4" in shown.out
    assert "skipped.jsonl: line 3: it is truncated" in shown.err


def by_hand(model, batch):
    model.zero_grad()
    model.manual_backward(mse(model, batch))
    model.optimizers().step()


@pytest.mark.parametrize("step", [mse, likelihood, by_hand])
@pytest.mark.parametrize("options", [{}, {"min_epochs": 3}, {"min_steps": 99}])
def test_stop_ends_the_fit_before_the_bad_update(step, options):
    def run(data, guard, **options):
        torch.manual_seed(0)
        return fit(Model(step, manual=step is by_hand, net=normed()), data, guard, **options)

    outcome = run(batches(spoil=3), GradGuard("stop"), max_epochs=5, **options)
    assert outcome.error is None and outcome.trainer.state.finished and outcome.model.index == 3
    assert outcome.only("nonfinite_input", "error") and state_of(outcome) == state_of(run(batches()[:3], False))
    assert all(getattr(outcome.trainer, name) == value for name, value in options.items())


def test_stop_ends_the_fit_on_poisoned_weights_too():
    model = Model(optimizers=lambda model: torch.optim.Adam(model.parameters(), eps=0.0), spare=nn.Linear(1, 1))
    model.step = lambda model, batch: mse(model, batch) + 0 * model.spare.weight.sum()
    outcome = fit(model, guard=GradGuard("stop"), max_epochs=5)
    assert outcome.error is None and outcome.only("nonfinite_state", "error") and outcome.trainer.global_step == 1


@pytest.mark.parametrize("action", ["stop", "raise"])
def test_one_diverging_trial_does_not_abort_a_sweep(action):
    def objective(trial):
        rate = trial.suggest_categorical("rate", [0.01, 1e6])
        outcome = fit(Model(optimizers=lambda m: torch.optim.SGD(m.parameters(), rate)), batches(30), GradGuard(action))
        if outcome.error is not None:
            raise outcome.error
        if any(finding.severity == "error" for finding in outcome.guard.findings):
            raise optuna.TrialPruned
        return 0.0

    study = optuna.create_study()
    for rate in (1e6, 0.01):
        study.enqueue_trial({"rate": rate})
    if action == "raise":
        with pytest.raises(GradGuardError):
            study.optimize(objective, 2)
    else:
        study.optimize(objective, 2)
        assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE"]
