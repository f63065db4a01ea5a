"""The environment, loggers, remote folders, notebooks and saved models."""

import importlib
import json
import pickle
import sys
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_gradguard import Finding, GradGuard
from lightning_gradguard.cli import main
from lightning_gradguard.options import Policy
from lightning_gradguard.report.publisher import Publisher
from tests.harness import QUIET, Model, batches, fit, reports, skipped


def test_any_option_from_the_environment(monkeypatch):
    options = {"ACTION": "skip", "REPORT_DIR": "my reports", "SAVE_REPRO": "yes", "IGNORE": "graph_cut, gradient_spike"}
    for name, value in options.items():
        monkeypatch.setenv(f"GRADGUARD_{name}", value)
    monkeypatch.setenv("GRADGUARD", "1")
    assert fit(Model(), batches(spoil=3), guard=False).error is None
    assert len(skipped("my reports")) == 1 and list(Path("my reports").glob("*/repro"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("GRADGUARD_REPORTDIR", "Did you mean 'GRADGUARD_REPORT_DIR'"),
        ("GRADGUARD_TIME_LIMIT", "GRADGUARD_TIME_LIMIT.*number"),
    ],
)
def test_wrong_variable_is_named(name, message, monkeypatch):
    monkeypatch.setenv("GRADGUARD", "1")
    monkeypatch.setenv(name, "soon")
    with pytest.raises(ValueError, match=message):
        L.Trainer(**QUIET)


def test_option_alone_turns_nothing_on_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("GRADGUARD_ACTION", "skip")
    assert not L.Trainer(**QUIET).callbacks and "GRADGUARD_ACTION had no effect" in caplog.text


def test_finding_reaches_tensorboard_as_text():
    logger = TensorBoardLogger(".")
    fit(Model(), batches(spoil=3), logger=logger)
    events = EventAccumulator(logger.log_dir).Reload()
    (event,) = events.Tensors("gradguard/nonfinite_input/text_summary")
    text = event.tensor_proto.string_val[0].decode()
    assert event.step == 3 and text.startswith("    error[nonfinite_input]") and "dataset[3]" in text


@pytest.mark.filterwarnings("ignore:::mlflow")
def test_finding_reaches_mlflow_and_leaves_its_store_sound(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(tracking_uri="file:./mlruns")
    fit(Model(), batches(spoil=3), logger=logger, default_root_dir="root").only("nonfinite_input")
    (artifact,) = logger.experiment.list_artifacts(logger.run_id, "gradguard")
    assert "dataset[3]" in Path(logger.experiment.download_artifacts(logger.run_id, artifact.path)).read_text()
    assert len(reports("root")) == 1 and all((f / "meta.yaml").exists() for f in Path("mlruns").glob("[!.]*"))


@pytest.mark.parametrize("by_option", [False, True])
def test_findings_repros_and_the_list_land_in_a_remote_folder(by_option, tmp_path):
    root, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    for _ in range(2):
        guard = GradGuard("skip", save_repro=True, report_dir=f"{root}/gradguard" if by_option else None)
        outcome = fit(Model(), batches(spoil=[1, 3]), guard, default_root_dir=None if by_option else root)
        assert outcome.only("nonfinite_input") and not reports()
    memory.get(f"{root}/gradguard", "copy", recursive=True)
    assert len(reports("copy")) == len(list(Path("copy").glob("*/repro/tensors.safetensors"))) > 0
    assert [entry["batch_idx"] for entry in skipped("copy")] == [1, 3, 1, 3]
    assert main(["show", "copy"]) == 0 and main(["show", root]) == 2


def test_notebook_cell_is_named_as_a_cell(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", ".")
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance()
    try:
        shell.run_cell("x = 1", store_history=True)
        shell.run_cell("def step(model, batch):\n    return model.net(batch[0].log()).mean()", store_history=True)
        outcome = fit(Model(shell.user_ns["step"]))
    finally:
        shell.cleanup()
        shell.history_manager.end_session()
        InteractiveShell.clear_instance()
    assert "at Cell In[2], line 2" in str(outcome.error) and "--> Cell In[2], line 2" in str(outcome.alarms[0])
    assert json.loads(reports()[0].read_text())["origin"]["cell"] == "In[2]"


def test_guard_among_hyperparameters_loads_with_weights_only():
    guard = fit(Model(lambda model, batch: model.net(batch[0].log()).mean())).guard
    torch.save({"hyper_parameters": {"callbacks": [guard]}}, "saved.pt")
    (loaded,) = torch.load("saved.pt", weights_only=True)["hyper_parameters"]["callbacks"]
    assert repr(loaded.findings) == repr(guard.findings) and fit(Model(), batches(spoil=1), loaded).error is not None


def test_darts_is_told_of_every_class_in_a_pickled_guard(monkeypatch, tmp_path):
    """darts is too large to install for one call, so a package of its name takes the list."""
    (tmp_path / "darts/utils").mkdir(parents=True)
    (tmp_path / "darts/utils/serialization.py").write_text("allowed = []\nadd_safe_globals = allowed.extend\n")
    (tmp_path / "darts/models.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    allowed = importlib.import_module("darts.utils.serialization").allowed
    importlib.import_module("darts.models")
    for name in [name for name in sys.modules if name.startswith("darts")]:
        del sys.modules[name]

    class Restricted(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            assert found in allowed
            return found

    Path("guard").write_bytes(pickle.dumps(fit(Model(lambda m, b: m.net(b[0].log()).mean())).guard))
    with open("guard", "rb") as file:
        assert Restricted(file).load().findings[0].origin.op == "log"


def test_no_flood_of_findings_keeps_an_error_from_being_printed(capsys):
    publisher = Publisher(Policy([GradGuard()._options]), "reports", (recorded := []).append)
    for number in range(150):
        for kind, severity in (("graph_cut", "warning"), ("nonfinite_state", "error")):
            finding = Finding(kind, severity, f"{kind} {number}.", "help", "observed", parameters=(str(number),))
            publisher.publish(finding, show=True, save=False, final=False)
    printed = capsys.readouterr().err
    assert all(f"nonfinite_state {number}." in printed for number in range(150))
    assert sum(finding.kind == "graph_cut" for finding in recorded) == printed.count("warning[graph_cut]") == 20
