"""A healthy program with some habits: ``program.py ROUTE HABIT ...``. It prints all that a guard could change."""

import gc
import hashlib
import os
import random
import sys
import threading
import weakref
from types import SimpleNamespace

import habits
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROUTE, *NAMES = sys.argv[1:]
RANK = int(os.environ.get("RANK", 0))
HABITS = [getattr(habits, name)() for name in NAMES]
EPOCHS = 2


def compute(run, x, y):
    os.environ["STEPS"] += "."  # no sandbox puts this back
    for habit in HABITS:
        x = habit.before(run, x)
    loss = (run.forward(x) - y).square().mean()
    for habit in HABITS:
        loss = habit.loss(run, x, loss)
    return loss


def updater():
    return next((habit for habit in HABITS if type(habit).update is not habits.Habit.update), habits.Habit())


def finish_step(run):
    for habit in HABITS:
        habit.after(run)
    run.step += 1


def plain_loop(run, guard):
    if torch.distributed.is_initialized():
        run.net.forward_of_step = run.forward
        run.forward = nn.parallel.DistributedDataParallel(habits.Wrapper(run.net), find_unused_parameters=True)
    run.optimizer, run.backward = run.make_optimizer(), lambda loss: loss.backward()
    for _ in range(EPOCHS):
        for x, y in run.loader:
            if guard is not None:
                guard.begin_step(x, y)
            updater().update(run, lambda x=x, y=y: compute(run, x, y))
            finish_step(run)


def lightning(run, guard):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = run.net, type(updater()) is habits.Habit

        def training_step(self, batch):
            if self.automatic_optimization:
                return compute(run, *batch)
            run.optimizer, run.backward = self.optimizers(), self.manual_backward
            return updater().update(run, lambda: compute(run, *batch))

        def validation_step(self, batch):
            self.log("val_loss", (run.forward(batch[0]) - batch[1]).square().mean(), sync_dist=True)

        def on_train_batch_end(self, *_):
            finish_step(run)

        def configure_optimizers(self):
            run.optimizer = run.make_optimizer()
            return run.optimizer

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    trainer = L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_find_unused_parameters_true" if ranks > 1 else "auto",
        max_epochs=EPOCHS,
        limit_val_batches=2,
        use_distributed_sampler=False,
        logger=L.pytorch.loggers.CSVLogger("logs", version=0),
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[guard] if guard else [],
    )
    trainer.fit(Module(), run.loader, DataLoader(TensorDataset(*(-each for each in run.loader.dataset.tensors)), 8))


def digest(*values):
    return hashlib.sha256(repr(values).encode()).hexdigest()


def train(guard):
    """Returns weak references to what should be gone afterwards."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))
    run = SimpleNamespace(net=nn.ModuleDict({"layers": layers}), forward=layers, step=0, rank=RANK, notes=[])
    run.make_optimizer = lambda: torch.optim.Adam(run.net.parameters(), lr=0.003)
    x = torch.randn(2, 96, 4)[RANK]
    run.loader = DataLoader(TensorDataset(x, x[:, :1] - x[:, 1:2]), 8, shuffle=True)
    for habit in HABITS:
        habit.build(run)
    (lightning if ROUTE in ("trainer", "callback") else plain_loop)(run, guard)
    for habit in HABITS:
        habit.end(run)
    print("weights", digest([value.tolist() for value in run.net.state_dict().values()]))
    print("optimizer", digest([[v.tolist() for v in each.values()] for each in run.optimizer.state.values()]))
    print("random", digest(torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]))
    print("steps", len(os.environ["STEPS"]), "notes", run.notes)
    parts = {"weights": layers[0].weight, "optimizer": run.optimizer, "loader": run.loader}
    return {name: weakref.ref(part) for name, part in parts.items()}


def main():
    sys.stdout = open(f"stdout{RANK}", "w", buffering=1)  # noqa: SIM115
    os.dup2(sys.stdout.fileno(), 1)
    os.environ["STEPS"], guard, references = "", None, {}
    if ROUTE in ("callback", "LoopGuard"):
        import lightning_gradguard

        cls = lightning_gradguard.GradGuard if ROUTE == "callback" else lightning_gradguard.LoopGuard
        guard = cls(report_dir=os.path.abspath("gradguard"))
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        references["group"] = weakref.ref(torch.distributed.group.WORLD)
    references |= train(guard)
    if "RANK" in os.environ:
        gc.collect()  # as the group's last owner, DDP can hang without any guard
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    HABITS.clear()
    gc.collect()
    print("alive", [name for name, reference in references.items() if reference() is not None])
    for thread in threading.enumerate():
        if "gradguard" in thread.name:
            thread.join(5)  # a watchdog sees that its process group has gone only when it next wakes
    print("threads", sorted(thread.name for thread in threading.enumerate() if "gradguard" in thread.name))
    sys.exit(habits.exit_code)


if __name__ == "__main__":
    main()
