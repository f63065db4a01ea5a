"""DeepSpeed on two CPU ranks: its own engine, Lightning's strategy, Accelerate and transformers' Trainer."""

import importlib
import warnings

import pytest

from tests.frontends.loop.launch import run

pytestmark = pytest.mark.cpu(reason="it runs DeepSpeed's CPU accelerator")

HEAD = """
import atexit, hashlib, os, sys, deepspeed, torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from lightning_gradguard import GradGuard, LoopGuard

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # nothing to compile
deepspeed.get_accelerator().is_fp16_supported = lambda: True
given = dict(word.split("=") for word in sys.argv[1:])
precision, fault, action = given.get("precision", "fp32"), given.get("fault"), given.get("action")
dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
zero = {"stage": int(given.get("stage", 2)), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
zero |= {"stage3_param_persistence_threshold": 10}
zero |= {"offload_optimizer": {"device": "cpu"}} if "offload" in given else {}
config = {
    "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0,
    "zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False, "zero_optimization": zero,
}
config |= {"bf16": {"enabled": True, "check_grad_overflow": "checked" in given}} if precision == "bf16" else {}
config |= {"fp16": {"enabled": True, "initial_scale_power": 17}} if precision == "fp16" else {}
if "room" in given:
    import lightning_gradguard.replay.budget as budget
    budget._DIAGNOSIS = 2**-20

torch.manual_seed(0)
x, y = torch.randn(256, 4), torch.rand(256, 1) + 0.5
y[slice(None) if fault == "always" else 205] = {"loss": 0, "always": 0, "spike": 1e30}.get(fault, 1)
x[205] = {"input": torch.nan, "gradient": 0}.get(fault, 1)
data = TensorDataset(x.to(dtype), y.to(dtype))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(4, 7, bias=False), nn.Sequential(nn.Tanh(), nn.Dropout(0.1), nn.Linear(7, 1))

    def forward(self, x, y):
        hidden = self.first(x)
        penalty = hidden.float().square().sum(1).sqrt().mean()  # origin of a gradient
        error = self.rest(hidden).float() - y.float().log()  # origin
        return error.pow(4 if fault == "spike" else 2).mean() + 0.01 * penalty

def own_share(records):  # on CPUs, Accelerate takes each of DeepSpeed's ranks for the only one
    return DataLoader(records, 4, sampler=DistributedSampler(records, shuffle=False))

def adam(net):
    global optimizer
    groups = [{"params": list(net.first.parameters())}, {"params": list(net.rest.parameters()), "lr": 0.02}]
    optimizer = torch.optim.AdamW(groups, lr=0 if fault == "still" else 0.01)
    optimizer.param_groups[1]["lr"] *= fault != "still"
    return optimizer

@atexit.register
def report():
    tensors = [getattr(p, "ds_tensor", p).flatten()[:-1] for p in net.parameters()]  # without the padding
    tensors += [t for state in optimizer.state.values() for t in state.values()]
    data = b"".join(t.detach().double().numpy().tobytes() for t in [*tensors, torch.get_rng_state()])
    print(f"weights {hashlib.sha256(data).hexdigest()}\\nfinite {all(t.isfinite().all() for t in tensors)}")

net = Net()
"""
ENGINE = f"""{HEAD}
deepspeed.init_distributed("gloo")
engine, *_ = deepspeed.initialize(model=net, optimizer=adam(net), config=config)
guard = action and LoopGuard(action)
loader = own_share(data)
for epoch in range(int(given.get("epochs", 1))):
    for x, y in loader:
        guard and guard.begin_step(x, y)
        engine.backward(engine(x, y))
        engine.step()
        for group in optimizer.param_groups if fault == "wild" and engine.global_steps == 40 else ():
            group["lr"] = 20.0
guard and guard.close()
"""
LIGHTNING = f"""{HEAD}
import lightning as L
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

class OnCpu(DeepSpeedStrategy):
    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return self.net(*batch)

    def configure_optimizers(self):
        return adam(self.net)

del config["gradient_accumulation_steps"]
trainer = L.Trainer(
    accelerator="cpu", devices=2, strategy=OnCpu(config=config), max_epochs=1, accumulate_grad_batches=2, logger=False,
    precision={{"fp32": "32-true", "bf16": "bf16-true"}}[precision], callbacks=[GradGuard(action)] if action else [],
    enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(Model(), DataLoader(data, 4))
"""
ACCELERATE = f"""{HEAD}
from accelerate import Accelerator, DeepSpeedPlugin
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config), gradient_accumulation_steps=2)
model, wrapped = accelerator.prepare(net, adam(net))
loader = own_share(data)
assert isinstance(model, deepspeed.DeepSpeedEngine)
guard = action and LoopGuard(action)
for x, y in loader:
    guard and guard.begin_step(x, y)
    with accelerator.accumulate(model):
        accelerator.backward(model(x, y))
        wrapped.step()
        wrapped.zero_grad()
guard and guard.close()
"""
TRANSFORMERS = f"""{HEAD}
import transformers

class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs)

    def get_train_dataloader(self):
        return own_share(self.train_dataset)

arguments = transformers.TrainingArguments(
    "out", deepspeed=config, per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=1,
    report_to="none", disable_tqdm=True, save_strategy="no",
)
records = [{{"x": x, "y": y}} for x, y in data]
guards = [LoopGuard(action)] if action else []
trainer = Trainer(net, arguments, train_dataset=records, optimizers=(adam(net), None), callbacks=guards)
trainer.train()
assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
"""
PROGRAMS = {"engine": ENGINE, "lightning": LIGHTNING, "accelerate": ACCELERATE, "transformers": TRANSFORMERS}


@pytest.fixture(autouse=True)
def imported(monkeypatch):
    """Here, and not in each rank."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("deepspeed")
        for name in ("transformers.trainer", "deepspeed.runtime.zero.muon.muon_optimizer"):
            importlib.import_module(name)


def train(program="engine", guard=None, **settings):
    source = PROGRAMS[program]
    if settings.get("fault") == "gradient":
        source = source.replace("# origin\n", "\n").replace("# origin of a gradient", "# origin")
    return run(source, *(f"{name}={value}" for name, value in settings.items()), guard=guard, ranks=2)


def assert_named(result, kind="nonfinite_forward", has_line=True):
    assert result.blamed == {(kind, has_line)}, result.output
    assert [record["index"] for record in result.alarms[0]["records"]] == [205]
    assert result.output.count("finite True") == 2


@pytest.mark.parametrize(
    ("program", "settings"),
    [
        ("engine", {"stage": 0}),
        ("engine", {"stage": 1, "precision": "fp16"}),
        ("engine", {"stage": 2, "precision": "bf16", "offload": 1}),
        ("engine", {"stage": 3, "offload": 1}),
        ("lightning", {"stage": 1, "precision": "bf16"}),
        ("lightning", {"stage": 3}),
        ("accelerate", {"stage": 2}),
        ("transformers", {"stage": 3}),
    ],
    ids=str,
)
def test_healthy_run_is_untouched_and_a_fault_is_named(program, settings):
    plain, healthy = train(program, **settings), train(program, action="raise", **settings)
    assert plain.codes == [0, 0], plain.output
    assert (sorted(healthy.weights), healthy.alarms) == (sorted(plain.weights), []), healthy.output
    broken = train(program, action="skip", fault="loss", **settings)
    assert_named(broken)
    assert broken.codes == [0, 0] and "skipped 1 optimizer step" in broken.output
    assert program == "lightning" or broken.alarms[0]["rank"] == 1


@pytest.mark.parametrize("stage", [2, 3])
def test_step_that_deepspeed_skips_is_explained_and_the_run_is_the_same(stage):
    settings = {"stage": stage, "precision": "bf16", "checked": 1, "fault": "gradient"}
    plain, guarded = train(**settings), train(guard=[], **settings)
    assert_named(guarded, "nonfinite_backward")
    assert guarded.alarms[0]["severity"] == "warning" and "DeepSpeed skips this step" in guarded.output
    assert (guarded.codes, sorted(guarded.weights)) == ([0, 0], sorted(plain.weights))


@pytest.mark.parametrize(("action", "codes"), [("raise", [1, 1]), ("stop", [0, 0])])
def test_ranks_stop_together_before_an_update_that_deepspeed_would_apply(action, codes):
    assert "finite False" in train(precision="bf16", fault="input").output
    result = train(precision="bf16", fault="input", action=action)
    assert_named(result, "nonfinite_input", None)
    assert result.codes == codes and "intact" in result.alarms[0]["weights"]


def test_run_whose_every_step_is_skipped_stops():
    result = train(fault="always", action="raise")
    assert [each["severity"] for each in result.alarms] == ["warning", "error"], result.output
    assert result.codes == [1, 1]


def test_model_that_is_too_large_to_gather_is_protected_and_says_so():
    result = train(stage=3, fault="loss", action="skip", room=1)
    assert (result.blamed, result.codes) == ({("nonfinite_forward", None)}, [0, 0]), result.output
    assert "too large" in result.alarms[0]["notes"][0] and result.output.count("finite True") == 2


@pytest.mark.parametrize(
    ("fault", "kind", "epochs"),
    [("spike", "gradient_spike", 3), ("still", "stalled_update", 3), ("wild", "divergence", 6)],
)
def test_silent_fault(fault, kind, epochs):
    result = train(stage=3, fault=fault, action="raise", epochs=epochs)
    assert {each["kind"] for each in result.alarms} == {kind}, result.output
