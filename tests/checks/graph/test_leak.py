"""Graphs that pile up, and graphs that are kept within bounds."""

from collections import defaultdict, deque

import lightning as L
import pytest
import torch
from torch import nn

from tests.checks.programs import Classifier, assert_healthy, train


class Meter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value):
        self.sum += value  # origin
        self.count += 1


class Metered(Classifier):
    def __init__(self):
        super().__init__()
        self.meter = Meter()

    def training_step(self, batch, batch_idx):
        self.meter.update(loss := self.loss(batch))
        return loss


class HistoryByName(Classifier):
    def __init__(self):
        super().__init__()
        self.history = defaultdict(list)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.history["loss"].append(loss)  # origin
        return loss


class ReplayMemory(Classifier):
    def __init__(self):
        super().__init__()
        self.memory = deque(maxlen=None)

    def forward(self, x):
        scores = self.net(x)
        self.memory.append((x, scores.softmax(1)))  # origin
        return scores


class FeatureBank(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(4, 16, 4))

    def training_step(self, batch, batch_idx):
        self.bank[batch_idx % 4] = self(batch[0])  # origin
        return self.loss(batch)


class OnlyTheTailIsRead(Classifier):
    def __init__(self):
        super().__init__()
        self.outputs = []
        self.net[0].register_forward_hook(lambda layer, inputs, output: self.outputs.append(output))  # origin

    def on_train_epoch_end(self):
        self.log("activation", torch.stack(self.outputs[-40:]).mean())


class HookInACallback(Classifier):
    def configure_callbacks(self):
        class Activations(L.Callback):
            def on_fit_start(self, trainer, module):
                self.seen = []
                module.net[0].register_forward_hook(self.note)

            def note(self, layer, inputs, output):
                self.seen.append(output.mean())  # origin

        return Activations()


@pytest.mark.parametrize(
    "build", [Metered, HistoryByName, ReplayMemory, FeatureBank, OnlyTheTailIsRead, HookInACallback]
)
def test_the_line_that_keeps_the_graphs_is_named(build):
    train(build(), epochs=4).located("graph_leak", "warning")


class OutputsOfOneEpoch(Classifier):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        self.outputs.append(loss := self.loss(batch))
        return loss

    def on_train_epoch_end(self):
        self.log("loss", torch.stack(self.outputs).mean())
        self.outputs.clear()


class Window(Classifier):
    def __init__(self):
        super().__init__()
        self.recent = deque(maxlen=100)

    def training_step(self, batch, batch_idx):
        self.recent.append(loss := self.loss(batch))
        return loss


class LastOutputOfEachBatch(Classifier):
    def __init__(self):
        super().__init__()
        self.latest = {}

    def training_step(self, batch, batch_idx):
        self.latest[batch_idx] = loss = self.loss(batch)
        return loss


class SumThatIsResetAtEachReport(Classifier):
    total = 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.total = self.total + loss
        if self.global_step % 90 == 89:
            self.total = 0
        return loss


class FirstFewOnly(Classifier):
    def __init__(self):
        super().__init__()
        self.examples = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if len(self.examples) < 100:
            self.examples.append(loss)
        return loss


class NormalizedWeights(Classifier):
    def __init__(self):
        super().__init__()
        nn.utils.spectral_norm(self.net[0])


@pytest.mark.parametrize(
    "build",
    [OutputsOfOneEpoch, Window, LastOutputOfEachBatch, SumThatIsResetAtEachReport, FirstFewOnly, NormalizedWeights],
)
def test_bounded_graphs(build):
    assert_healthy(build, batches=100, epochs=2)
