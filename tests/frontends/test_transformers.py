"""transformers' Trainer at its defaults: its clipping, loggers, checkpoints, datasets and evaluation."""

import importlib
import json
import os

import pytest

from tests.frontends.loop.launch import run

routes = pytest.mark.parametrize("announced", [False, True], ids=["gradguard run", "LoopGuard"])

PROGRAM = """
import sys, datasets, torch, transformers
from kit import DEVICE, network, report
from lightning_gradguard import LoopGuard

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels=None):
        return {{"logits": self.net(x)[:, 0]}}

class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(inputs["x"])
        loss = (outputs["logits"] - inputs["labels"].log()).square().mean()  # origin
        loss = loss * getattr(model, "factor", 1)
        return (loss, outputs) if return_outputs else loss

class Edit(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, **_):
        {edit}

x, y = torch.randn(240, 4), torch.rand(240) + 0.5
def split():
    whole = datasets.Dataset.from_dict({{"x": x.tolist(), "labels": y.tolist(), "number": range(240)}})
    return whole.shuffle(seed=0).train_test_split(40, seed=0)
trained, held_out = (part["number"][:] for part in split().values())
{spoil}
print("bad", (y < 0.5).nonzero().flatten().tolist())
parts = split()
settings = dict(report_to=[], disable_tqdm=True, save_strategy="no", learning_rate=0.01) | {settings}
arguments = transformers.TrainingArguments("out", use_cpu=DEVICE == "cpu", **settings)
arguments._n_gpu = min(arguments.n_gpu, 1)  # or it takes `nn.DataParallel` to all of them
guards = [LoopGuard(**{options})] if "--announced" in sys.argv else []
callbacks = [*guards, Edit()]
trainer = Trainer(Net(), arguments, train_dataset=parts["train"], eval_dataset=parts["test"], callbacks=callbacks)
trainer.train()
trainer.state.save_to_json("state.json")
report(trainer.model)
"""
POISON = "state.global_step == 32 and model.net[0].weight.data.fill_(torch.nan)"


@pytest.fixture(autouse=True)
def imported():
    """Here, and not in each child."""
    for name in ("datasets", "accelerate", "transformers.trainer"):
        importlib.import_module(name)


def train(announced, spoil="", edit="pass", options=None, **settings):
    source = PROGRAM.format(spoil=spoil, edit=edit, options=options or {}, settings=settings)
    if announced is None or announced:
        return run(source, *["--announced"] * bool(announced), guard=None)
    flags = [f"--{name.replace('_', '-')}={value}".removesuffix("=True") for name, value in (options or {}).items()]
    return run(source, guard=flags)


def records_of(result):
    return str([record["index"] for record in result.alarms[0]["records"]])


def files_of(result):
    return sorted(str(path.relative_to(result.folder)) for path in result.folder.glob("out/**/*"))


@routes
def test_healthy_run_has_the_same_weights_logs_and_checkpoints(announced):
    settings = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 2, "eval_strategy": "epoch"}
    plain, guarded = train(None, **settings), train(announced, **settings)
    assert plain.weights and (guarded.weights, guarded.alarms) == (plain.weights, []), guarded.output
    assert files_of(guarded) == files_of(plain) and "gradguard/" not in (guarded.folder / "state.json").read_text()


@routes
def test_record_has_its_index_from_before_the_shuffles_and_splits(announced):
    result = train(announced, "y[trained[7]] = 0")
    assert (result.blamed, records_of(result)) == ({("nonfinite_forward", True)}, result.value("bad")), result.output


def test_subclass_may_call_the_trainers_methods_in_its_own_way():
    own = """
class Trainer(Trainer):
    def prediction_step(self, net, batch):
        return {"loss": self.compute_loss(net.eval(), self._prepare_inputs(batch)).item()}

    def evaluate(self, *args, **kwargs):
        for batch in self.get_eval_dataloader():
            self.prediction_step(net=self.model, batch=batch)
            self.prediction_step(self.model, batch)
        handler = self.callback_handler
        self.control = handler.on_evaluate(args=self.args, state=self.state, control=self.control, metrics=None)
        return {}
"""
    plain, guarded = (train(route, own, eval_strategy="epoch") for route in (None, True))
    assert plain.weights and (guarded.weights, guarded.alarms) == (plain.weights, []), guarded.output


def test_default_clipping_hides_no_spike():
    result = train(True, edit="model.factor = 1e4 if state.global_step == 60 else 1")
    assert [(each["kind"], each["global_step"]) for each in result.alarms] == [("gradient_spike", 60)]


@routes
def test_evaluation(announced):
    result = train(announced, "y[held_out[21]] = -1", eval_strategy="epoch")
    assert (result.blamed, records_of(result)) == ({("nonfinite_validation", True)}, result.value("bad")), result.output
    assert result.code == 0 and result.weights == train(None, eval_strategy="epoch").weights


@routes
def test_findings_and_statistics_reach_the_loggers(announced):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"action": "skip", "log_statistics": True}
    result = train(announced, "y[trained[7]] = 0", options=options, report_to=["tensorboard"], logging_steps=5)
    last = [entry for entry in json.loads((result.folder / "state.json").read_text())["log_history"] if "loss" in entry]
    assert last[-1]["gradguard/skipped_steps"] == 3 and any("grad_norm" in name for name in last[-1] if "/" in name)
    tags = EventAccumulator(str(next(result.folder.rglob("events.*")).parent)).Reload().Tags()
    assert (
        "gradguard/nonfinite_forward/text_summary" in tags["tensors"] and "train/gradguard/findings" in tags["scalars"]
    )


@routes
def test_poisoned_checkpoints_push_out_no_sound_one(announced):
    from transformers.trainer_utils import get_last_checkpoint

    settings = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 1}
    result = train(announced, edit=POISON, options={"action": "warn"}, **settings)
    assert get_last_checkpoint(result.folder / "out").endswith("checkpoint-30"), result.output
    assert result.alarms[0]["evidence"]["checkpoint"].endswith("out/checkpoint-30")
    assert [path.name for path in (result.folder / "out/poisoned").iterdir()] == ["checkpoint-75"]


@pytest.mark.parametrize(
    "best",
    [{}, {"metric_for_best_model": "loss", "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 5}],
)
def test_last_checkpoint_before_a_ruin_outlasts_the_rotation(best):
    edit = "optimizer.param_groups[0]['lr'] = 0.01 if (at := state.global_step - 100) < 0 else 0.05 * 1.15**at"
    settings = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 1, "num_train_epochs": 7}
    result = train(True, edit=edit, **settings, **best)
    (finding,) = (each for each in result.alarms if each["kind"] == "divergence")
    named = finding["evidence"]["checkpoint"].rpartition("/")[2]
    assert named in (left := os.listdir(result.folder / "out")) and len(left) == 2, (left, result.output)
    assert int(named.rpartition("-")[2]) <= finding["evidence"]["first sign"]["global_step"]
