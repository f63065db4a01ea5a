"""A hand-written loop with the few names of Lightning's that the kinds' examples use, so that they run without it."""

import contextlib
import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_gradguard import LoopGuard


def GradGuard(**options):
    return LoopGuard(**options) if "--announced" in sys.argv else None


class LightningModule(nn.Module):
    automatic_optimization = True

    def forward(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)

    def log(self, name, value):
        self.logged = value

    def optimizers(self):
        return SimpleNamespace(zero_grad=self.trainer.optimizer.zero_grad, step=self.trainer.step)

    def manual_backward(self, loss):
        if self.trainer.wrapper is not self:
            self.trainer.wrapper.reducer.prepare_for_backward([])
        self.trainer.scaler.scale(loss).backward()

    def on_train_start(self):
        pass

    on_after_backward = on_train_epoch_end = on_train_start


class Trainer:
    def __init__(self, max_epochs, callbacks=(), plugins=(), strategy=None, use_distributed_sampler=True, **_):
        self.max_epochs, self.guard = max_epochs, next(iter(callbacks), None)
        self.scaler = plugins[0].scaler if plugins else torch.amp.GradScaler("cpu", enabled=False)
        self.is_ddp, self.shares_data = strategy == "ddp", use_distributed_sampler

    def step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def save_checkpoint(self, path):
        torch.save({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, path)

    def fit(self, model, loader, held_out=None, ckpt_path=None):
        self.model = self.wrapper = model
        model.trainer, optimizer, schedulers = self, None, []
        if self.is_ddp:
            alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group("gloo", **alone)
            self.wrapper = DistributedDataParallel(model)
            sampler = DistributedSampler(loader.dataset, shuffle=False) if self.shares_data else None
            loader = DataLoader(loader.dataset, loader.batch_size, sampler=sampler)
        if isinstance(optimizer := model.configure_optimizers(), tuple):
            optimizer, schedulers = optimizer[0][0], [each["scheduler"] for each in optimizer[1]]
        self.optimizer, guard = optimizer, self.guard
        if ckpt_path:
            model.load_state_dict(torch.load(ckpt_path)["model"])
        model.on_train_start()
        with guard or contextlib.nullcontext():
            for _ in range(self.max_epochs):
                for batch_idx, batch in enumerate(loader):
                    guard and guard.begin_step(batch)
                    with torch.autocast("cpu", torch.float16, enabled=self.scaler.is_enabled()):
                        loss = (self.wrapper if model.automatic_optimization else model)(batch, batch_idx)
                    if model.automatic_optimization:
                        optimizer.zero_grad()
                        self.scaler.scale(loss).backward()
                        model.on_after_backward()
                        self.step()
                    for scheduler in schedulers:
                        scheduler.step()
                if held_out is not None:
                    validate(model, held_out)
                model.on_train_epoch_end()
            if self.is_ddp:
                dist.barrier()


@torch.no_grad()
def validate(model, loader):
    model.eval()
    total = 0.0
    for batch_idx, batch in enumerate(loader):
        model.validation_step(batch, batch_idx)
        total += model.logged.item()
    model.train()
    return total / len(loader)
