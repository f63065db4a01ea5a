"""NaN in what a validation logs."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn import functional as F
from torchmetrics import Metric

from benchmarks.loopback import placement
from tests.checks.programs import Classifier, Regressor, assert_healthy, data, loader_of, records, train
from tests.distributed.launch import launch, result_of
from tests.harness import has_related, state_of, twice

KIND = "nonfinite_validation"


class Validated(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


def with_a_gap():
    x, label, y = records(64, seed=2)
    x[29, 1] = torch.nan
    return loader_of(x, label, y)


def test_a_bad_record_is_named_once_with_what_it_does_to_checkpoints():
    saver = ModelCheckpoint("saved", monitor="val_loss")
    outcome = train(Validated(), 5, validation=with_a_gap(), callbacks=[saver], enable_checkpointing=True)
    finding = outcome.only(KIND, "warning")
    assert (finding.batch_idx, finding.samples, finding.records[0]["index"]) == (1, (13,), 29)
    assert any("`ModelCheckpoint` monitors `val_loss`" in note for note in finding.notes)


def test_a_bad_record_in_the_second_of_two_loaders():
    class TwoSets(Classifier):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", self.loss(batch))

    finding = train(TwoSets(), 5, validation=[data(2), with_a_gap()]).only(KIND, "warning")
    assert (finding.parameters, finding.records[0]["index"]) == (("val_loss/dataloader_idx_1",), 29)


class Synchronized(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)


def on_two_ranks(rank):
    return result_of(train(Synchronized(), 6, validation=with_a_gap(), strategy="ddp", **placement()))


def test_only_the_rank_with_the_bad_record_reports_it():
    results, printed = launch(on_two_ranks)
    found = [(alarm.kind, alarm.rank, alarm.records[0]["index"]) for result in results for alarm in result.alarms]
    assert found == [(KIND, 1, 29)], printed


def test_the_diagnosis_leaves_the_run_as_it_was():
    plain, guarded = twice(Validated, data(5), validation=with_a_gap, max_epochs=3)
    guarded.only(KIND)
    assert (state_of(guarded), guarded.random_state) == (state_of(plain), plain.random_state)


def test_a_batch_with_every_label_ignored():
    class Masked(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))  # origin

    x, label, y = records(64, seed=2)
    label[32:48] = -100
    outcome = train(Masked(), 5, validation=loader_of(x, label, y), callbacks=[EarlyStopping("val_loss")])
    finding = outcome.located(KIND, "warning")
    assert finding.batch_idx == 2 and any("stops the run" in note for note in finding.notes)


def test_a_metric_that_divides_by_a_count_of_zero():
    class Precision(Metric):
        def __init__(self):
            super().__init__()
            self.add_state("right", torch.zeros(()), "sum")
            self.add_state("claimed", torch.zeros(()), "sum")

        def update(self, scores, truth):
            self.right += ((scores > 50) & truth).sum()
            self.claimed += (scores > 50).sum()

        def compute(self):
            return self.right / self.claimed  # origin

    class Scored(Validated):
        def __init__(self):
            super().__init__()
            self.score = Precision()

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.score.update(self(batch[0])[:, 0], batch[1] == 0)
            self.log("val_precision", self.score)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_precision"}}

    finding = train(Scored(), 5, validation=data(3)).located(KIND, "warning")
    assert finding.parameters == ("val_precision",) and any("ReduceLROnPlateau" in note for note in finding.notes)


def test_losses_that_are_stored_and_averaged_at_the_end():
    class Relative(Regressor):
        def on_validation_epoch_start(self):
            self.errors = []

        def validation_step(self, batch, batch_idx):
            self.errors.append(((self(batch[0]) - batch[2]) / batch[2]).abs().mean())  # origin

        def on_validation_epoch_end(self):
            self.log("val_loss", torch.stack(self.errors).mean())

    x, label, y = records(64, seed=2)
    y[50] = 0
    assert train(Relative(), 5, validation=loader_of(x, label, y)).located(KIND, "warning").batch_idx == 3


def test_losses_that_are_stored_as_numbers():
    class Numbers(Classifier):
        def on_validation_epoch_start(self):
            self.losses = []

        def validation_step(self, batch, batch_idx):
            self.losses.append((self.loss(batch) * (1 - batch_idx)).sqrt().item())  # origin

        def on_validation_epoch_end(self):
            self.log("val_loss", sum(self.losses) / len(self.losses))

    assert train(Numbers(), 5, validation=data(3)).located(KIND, "warning").batch_idx == 2


def test_a_nan_from_python_blames_no_line():
    class Outside(Classifier):
        def validation_step(self, batch, batch_idx):
            self.spread = float(self.loss(batch)) * torch.inf

        def on_validation_epoch_end(self):
            self.log("val_loss", self.spread - self.spread)  # related

    assert has_related(train(Outside(), 5, validation=data(3)).only(KIND, "warning"))


class NanInTheSanityCheckOnly(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch) / self.global_step)


class ScoreOfAnAbsentClass(Validated):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_recall_7", (self(batch[0]).argmax(1) == 7)[batch[1] == 7].float().mean())


class BestSoFarStartsAtInfinity(Classifier):
    best = torch.inf

    def validation_step(self, batch, batch_idx):
        self.log("val_cross_entropy", self.loss(batch))

    def on_validation_epoch_end(self):
        self.log("best_loss", self.best)
        if not self.trainer.sanity_checking:
            self.best = min(self.best, float(self.trainer.callback_metrics["val_cross_entropy"]))


class LossOfOneClassBesideTheTotal(Classifier):
    def validation_step(self, batch, batch_idx):
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        self.log_dict({"val/total_loss": losses.mean(), "val/loss_7": losses[batch[1] == 7].mean()})


@pytest.mark.parametrize(
    "build", [NanInTheSanityCheckOnly, ScoreOfAnAbsentClass, BestSoFarStartsAtInfinity, LossOfOneClassBesideTheTotal]
)
def test_healthy_validation(build):
    assert_healthy(build, 5, validation=data(3))
