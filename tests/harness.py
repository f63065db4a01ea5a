"""Small real Trainers around a step function, and checks on what the guard says about them."""

import csv
import gc
import json
import linecache
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
from hypothesis import HealthCheck, Phase, settings
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradguard import GradGuard

# A forked child's collector would copy the pages of all that is imported. It would also free the parent's garbage,
# which may then wait for threads that the child does not have.
os.register_at_fork(after_in_child=gc.freeze)

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
SIMULATION = getattr(torch.cuda, "simulation", None)  # see simulated_cuda/README.md
SEEDED = settings(
    max_examples=20,
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
ASSERTS = "on a GPU the kernel asserts, and no replay is possible"  # a reason to skip
FIXED_SCALE = {"init_scale": 64.0, "backoff_factor": 1 - 1e-12}  # too close to 1 to move an fp32 scale


def mse(model, batch):
    x, y = batch
    return (model.net(x) - y).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def scheduled(cls, **options):
    def optimizers(model):
        optimizer = cls(model.parameters(), lr=0.01, **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    return optimizers


def one_each(*names):
    return lambda model: [torch.optim.SGD(getattr(model, name).parameters(), lr=0.01) for name in names]


class Model(L.LightningModule):
    """``step(model, batch)`` is its training step, and ``model.index`` the batch's index. Other keywords are parts."""

    def __init__(self, step=mse, optimizers=sgd, manual=False, **parts):
        super().__init__()
        self.step, self.make_optimizers, self.automatic_optimization = step, optimizers, not manual
        for name, part in ({"net": nn.Linear(4, 1)} | parts).items():
            setattr(self, name, part)

    def training_step(self, batch, batch_idx):
        self.index = batch_idx
        return self.step(self, batch)

    def configure_optimizers(self):
        return self.make_optimizers(self)


class Runs:
    """Counts the runs of a step, in a mapping that no sandbox puts back."""

    def __init__(self):
        self._memory = mmap.mmap(-1, 8)

    @property
    def count(self):
        return int.from_bytes(self._memory[:])

    def note(self):
        self._memory[:] = (self.count + 1).to_bytes(8)
        return self.count


def normed():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))


def batches(count=6, spoil=None, value=torch.nan, row=2, seed=1):
    """Pairs of ``f32[8,4]`` and ``f32[8,1]``, with ``value`` in one row of each batch listed in ``spoil``."""
    generator = torch.Generator().manual_seed(seed)
    data = [[torch.randn(8, 4, generator=generator), torch.randn(8, 1, generator=generator)] for _ in range(count)]
    for index in [spoil] if isinstance(spoil, int) else spoil or ():
        data[index][0][row] = value
    return data


def loader(data):
    return DataLoader(data, batch_size=None, collate_fn=lambda batch: batch)


def fp16(device=DEVICE, **scaler):
    scaler = torch.amp.GradScaler(device, **({"init_scale": 1024.0} | scaler))
    return {"plugins": [MixedPrecision("16-mixed", device, scaler)]}


@dataclass
class Outcome:
    model: L.LightningModule
    trainer: L.Trainer
    guard: object
    error: BaseException | None

    @property
    def alarms(self):
        return [finding for finding in self.guard.findings if finding.severity != "info"]

    def only(self, kind, severity=None):
        """The one alarm, which must be of this kind and name no line."""
        finding = self._alarm(kind, severity)
        assert finding.origin is None or finding.origin.line is None, self.describe()
        return finding

    def located(self, kind, severity=None):
        """The one alarm, which must be of this kind and name a line that is marked `# origin`."""
        finding = self._alarm(kind, severity)
        assert finding.origin is not None and "# origin" in line_of(finding.origin), self.describe()
        return finding

    def _alarm(self, kind, severity):
        assert [finding.kind for finding in self.alarms] == [kind], self.describe()
        assert severity in (None, self.alarms[0].severity), self.describe()
        return self.alarms[0]

    def assert_silent(self):
        assert self.error is None and not self.alarms, self.describe()

    def describe(self):
        lines = [f"error: {self.error!r}"]
        for finding in self.guard.findings:
            lines += [f"{finding.kind} {finding.severity}: {finding.summary}", *finding.notes]
            lines += [line_of(finding.origin) if finding.origin else "", *finding.evidence.get("traceback", ())]
        return "\n".join(lines)


def line_of(span):
    return linecache.getline(span.file or "", span.line or 0)


def has_related(finding):
    return any("# related" in line_of(span) for span in finding.related)


def fit(model, data=None, guard=None, callbacks=(), ckpt_path=None, validation=None, **options):
    """Train for one epoch. ``guard=False`` means none. The Trainer's exception is returned, not raised."""
    guard = GradGuard() if guard is None else guard
    options = {"accelerator": DEVICE, "devices": 1, "max_epochs": 1, **QUIET, **options}
    trainer = L.Trainer(callbacks=[*callbacks, *([guard] if guard else [])], **options)
    error = None
    try:
        is_ready = isinstance(data, DataLoader | CombinedLoader)
        data = data if is_ready else loader(batches() if data is None else data)
        trainer.fit(model, data, validation, ckpt_path=ckpt_path)
    except Exception as raised:
        error = raised
    return Outcome(model, trainer, guard, error)


def tensors_by_path(path, value):
    if torch.is_tensor(value):
        yield path, value
    elif isinstance(value, dict | list):
        for position, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from tensors_by_path(f"{path}.{key if isinstance(key, str | int) else position}", item)


def state_of(outcome):
    """Weights, buffers and optimizer state, as bytes."""
    state = dict(outcome.model.state_dict())
    for number, optimizer in enumerate(outcome.trainer.optimizers):
        state |= dict(tensors_by_path(str(number), optimizer.state_dict()))
    return {key: value.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for key, value in state.items()}


def is_finite(model):
    return all(value.isfinite().all() for value in model.state_dict().values())


def twice(build, data=None, guard=None, **options):
    """The same seeded program without a guard, and with one. Each outcome also has the final random state."""
    outcomes = []
    for each in (False, guard):
        L.seed_everything(0, verbose=False)
        chosen = {name: value() if callable(value) else value for name, value in options.items()}
        outcome = fit(build(), data() if callable(data) else data, each, **chosen)
        on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
        outcome.random_state = torch.cat([torch.get_rng_state(), *on_gpu]).tolist()
        outcomes.append(outcome)
    return outcomes


def assert_untouched(build, data=None, guard=None, **options):
    plain, guarded = twice(build, data, guard, **options)
    assert plain.error is None, repr(plain.error)
    guarded.assert_silent()
    assert state_of(guarded) == state_of(plain)
    assert guarded.random_state == plain.random_state
    return guarded


def skipped(folder="."):
    """The lines of the list of skipped batches."""
    (path,) = Path(folder).rglob("skipped.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def reports(folder="."):
    return sorted(Path(folder).rglob("finding.json"))


def column(name):
    """One column of what a CSVLogger wrote under the working directory."""
    (path,) = Path().rglob("metrics.csv")
    with path.open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]
