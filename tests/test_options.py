"""Options, and the ways of turning the guard on."""

import subprocess
import sys
from pathlib import Path

import hydra.utils
import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import SingleDeviceStrategy
from omegaconf import OmegaConf

from lightning_gradguard import AutogradGuard, GradGuard, GradGuardError, GradientMonitor, NonFiniteGuard, ScalerGuard
from tests.harness import DEVICE, QUIET, Model, batches, fit, is_finite, loader, mse, reports


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"action": "rase"}, ValueError, "Did you mean 'raise'. Choose from: raise, skip, stop, warn"),
        ({"action": False}, ValueError, "YAML reads a bare on, off"),
        ({"reportdir": "x"}, TypeError, "Did you mean 'report_dir'. Choose from: action, report_dir, ignore"),
        ({"ignore": ["nan"]}, ValueError, "Choose from: nonfinite_input"),
        ({"ignore": "graph_cut:"}, ValueError, "no glob"),
        ({"ignore": {"graph_cut": False}}, ValueError, "a glob for 'graph_cut', or nothing"),
        ({"ignore": {"graph_cut": {"net": 1}}}, ValueError, "a glob for 'graph_cut', or nothing"),
        ({"audit": True, "replay": False}, ValueError, "cannot go with replay=False"),
        ({"replay": "never"}, ValueError, "replay must be true or false"),
        ({"ignore": [3]}, ValueError, "not 3"),
        ({"audit": "maybe"}, ValueError, "audit must be true or false"),
        ({"spike_factor": "1,5"}, ValueError, "spike_factor must be a number above 1"),
        ({"time_limit": "nan"}, ValueError, "time_limit"),
        ({"max_consecutive_skips": 2.5}, ValueError, "whole number"),
        ({"max_skip_share": 25}, ValueError, "at most 1"),
        ({"record_fields": True}, ValueError, "record_fields takes names of fields.*not True. Quote"),
        ({"record_fields": ["id", 3]}, ValueError, "not 3. Quote"),
        ({"record_fields": {"id": None}}, ValueError, "record_fields takes names of fields"),
        ({"record_fields": "[id, title]"}, ValueError, "as in 'id,title'"),
        ({"report_dir": "s4://bucket"}, ValueError, "local folder or a URL"),
    ],
)
def test_wrong_option_fails_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        GradGuard(**options)


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return mse(self, batch)

    def train_dataloader(self):
        return loader(batches(spoil=3))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def from_cli(arguments):
    config = f"trainer:\n  callbacks:\n  - class_path: lightning_gradguard.GradGuard\n    init_args: {arguments}\n"
    Path("config.yaml").write_text(config)
    defaults = {"accelerator": "cpu", "max_epochs": 1, **QUIET}
    cli = LightningCLI(
        Plain, args=["--config", "config.yaml"], run=False, trainer_defaults=defaults, save_config_callback=None
    )
    return cli.trainer.callbacks[0]


def from_hydra(arguments):
    return hydra.utils.instantiate(
        OmegaConf.create({"_target_": "lightning_gradguard.GradGuard", **yaml.safe_load(arguments)})
    )


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.parametrize("load", [from_cli, from_hydra])
@pytest.mark.parametrize(
    ("arguments", "reported"),
    [
        ("{action: Skip, max_consecutive_skips: 1e3, spike_factor: 1e3, audit: yes}", True),
        ("{ignore: nonfinite_input}", False),
        ("{ignore: 'gradient_spike, Nonfinite_Input'}", False),
        ("{ignore: ['nonfinite_input:net.*']}", False),
        ("{ignore: [nonfinite_input: net]}", False),
        ("{action: skip, ignore: ['nonfinite_input:head.*']}", True),
    ],
)
def test_yaml_as_people_type_it(load, arguments, reported):
    outcome = fit(Model(), batches(4, spoil=3), load(arguments))
    assert ("nonfinite_input" in [finding.kind for finding in outcome.alarms]) == reported
    assert is_finite(outcome.model) == reported


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.parametrize("load", [from_cli, from_hydra])
@pytest.mark.parametrize(
    ("typed", "shown"),
    [("[id, Title]", ["id", "Title"]), ("'id, Title'", ["id", "Title"]), ("id", ["id"]), ("[]", []), ("null", [])],
)
def test_record_fields_as_people_type_them(load, typed, shown):
    records = [{"x": torch.full((4,), torch.nan), "id": 7, "Title": "a", "i": 1}]
    model = Model(lambda model, batch: model.net(batch["x"]).mean())
    outcome = fit(model, torch.utils.data.DataLoader(records), load(f"{{record_fields: {typed}}}"))
    assert list(outcome.only("nonfinite_input").records[0]["fields"]) == shown


@pytest.mark.parametrize("ignore", [[{"nonfinite_input": None}], {"nonfinite_input": True}])
def test_kind_with_no_glob_is_ignored_whole(ignore):
    assert "nonfinite_input" not in [f.kind for f in fit(Model(), batches(4, spoil=3), GradGuard(ignore=ignore)).alarms]


def test_one_line_of_yaml_is_enough():
    assert isinstance(fit(Model(), batches(spoil=3), from_cli("{}")).error, GradGuardError)


@pytest.mark.parametrize("package", [L.pytorch, pl])
@pytest.mark.parametrize("route", ["environment", "callback"])
def test_both_packages(package, route, monkeypatch):
    module = type("Module", (package.LightningModule,), {k: v for k, v in vars(Plain).items() if k != "__init__"})()
    module.net = torch.nn.Linear(4, 1)
    monkeypatch.setenv("GRADGUARD", "1" if route == "environment" else "0")
    callbacks = GradGuard() if route == "callback" else None
    with pytest.raises(GradGuardError) as raised:
        package.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **QUIET).fit(module)
    assert raised.value.finding.samples == (2,)


def test_environment_variable_is_inert_when_unset():
    script = """
import sys, lightning
trainer = lightning.Trainer(logger=False)
assert "lightning_gradguard.environment" in sys.modules and "lightning_gradguard.frontends" not in sys.modules
assert not any("Guard" in type(callback).__name__ for callback in trainer.callbacks)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_environment_variable_yields_to_a_guard_in_the_code(monkeypatch):
    monkeypatch.setenv("GRADGUARD", "raise")
    callbacks = [GradGuard("skip")]
    for _ in range(2):  # Lightning appends the factory's callback to the caller's list
        L.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **QUIET).fit(Plain())
    assert len(callbacks[0].findings) == 1


def test_environment_variable_with_a_wrong_value(monkeypatch):
    monkeypatch.setenv("GRADGUARD", "skipp")
    with pytest.raises(ValueError, match="1, 0, raise, skip, stop, warn"):
        L.Trainer(**QUIET)


def test_each_guard_keeps_to_its_family():
    def cut(model, batch):
        return mse(model, batch).detach()

    fit(Model(), batches(spoil=3), AutogradGuard()).assert_silent()
    assert not hasattr(fit(Model(cut), guard=NonFiniteGuard()).error, "__notes__")
    assert fit(Model(cut), guard=AutogradGuard()).guard.findings[0].kind == "graph_cut"


def test_any_mix_of_guards_reports_once():
    others = [GradientMonitor(), ScalerGuard(), AutogradGuard("warn")]
    outcome = fit(Model(), batches(spoil=3), NonFiniteGuard("skip"), others)
    assert outcome.error is None and len(outcome.alarms) == len(reports()) == 1
    assert not any(guard.findings for guard in others)


def test_dataloader_iter_gets_one_line_and_is_still_guarded(capsys):
    class Pulling(Model):
        def training_step(self, dataloader_iter):
            return mse(self, [part.to(self.device) for part in next(dataloader_iter)[0]])

    outcome = fit(Pulling(), batches(spoil=3))
    assert outcome.only("nonfinite_forward").certainty == "unlocated" and is_finite(outcome.model)
    assert capsys.readouterr().err.count("gradguard: a step that takes `dataloader_iter`") == 1


def test_uncovered_strategy_gets_one_line_and_trains_as_before(capsys):
    # XLA is not installed here, so a working strategy carries the name.
    outcome = fit(
        Model(),
        batches(spoil=3),
        strategy=type("XLAStrategy", (SingleDeviceStrategy,), {})(torch.empty(0, device=DEVICE).device),
    )
    outcome.assert_silent()
    printed = capsys.readouterr().err
    assert printed.count("gradguard:") == 1 and "no check runs" in printed and outcome.trainer.global_step == 6


def test_callbacks_defaults_are_those_of_the_options():
    from lightning_gradguard.options import Options

    assert GradGuard()._options == Options(GradGuard._kinds)
