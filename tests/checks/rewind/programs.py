"""Runs that blow up by different mechanisms, and healthy ones whose loss jumps. Each takes 400 batches."""

import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.nn import functional as F

from tests.checks.programs import Classifier, Regressor, loader_of, mlp, records
from tests.harness import fp16

BATCHES = 400


def clean():
    return records(16 * BATCHES)


def quality(model):
    with torch.no_grad():
        return float(model.cpu().eval().loss(records(1000, seed=2)))


def outlier_in_an_accumulated_batch(is_broken):
    x, label, y = clean()
    y[16 * 301] = 3e3 if is_broken else y[16 * 301]
    return Regressor(), loader_of(x, label, y), {"accumulate_grad_batches": 2}


def fill_value_in_running_statistics(is_broken):
    class Normed(Classifier):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.BatchNorm1d(8), mlp())

        def configure_optimizers(self):
            return torch.optim.RMSprop(self.parameters(), lr=3e-3)

    x, label, y = clean()
    x[16 * 330, :4] = 1e15 if is_broken else 0
    return Normed(), loader_of(x, label, y), {}


def decay_set_to_the_wrong_unit_under_a_scaler(is_broken):
    class Decaying(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["weight_decay"] = (
                90 if is_broken and 370 <= batch_idx < 373 else 0
            )

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    return Decaying(), loader_of(*clean()), fp16()


def layer_reset_by_a_stray_hook_beside_an_average(is_broken):
    class Resetting(Classifier):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if is_broken and batch_idx == 360:
                self.net[0].weight.data.normal_(std=30)

    return (
        Resetting(),
        loader_of(*clean()),
        {"callbacks": [WeightAveraging(avg_fn=lambda old, new, _: old.lerp(new, 0.02))]},
    )


BLOW_UPS = [
    outlier_in_an_accumulated_batch,
    fill_value_in_running_statistics,
    decay_set_to_the_wrong_unit_under_a_scaler,
    layer_reset_by_a_stray_hook_beside_an_average,
]


class NewTask(Classifier):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), (batch[1] + (self.global_step >= 120)) % 4)


class Unfrozen(Classifier):
    rate = 0.1

    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 200:
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].requires_grad_().parameters(), "lr": 0.1})

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[-1].parameters(), lr=self.rate)


class HeavierPenalty(Classifier):
    def loss(self, batch):
        return super().loss(batch) + (self.global_step >= 200) * self(batch[0]).square().mean()


HEALTHY = [NewTask, Unfrozen, HeavierPenalty]
