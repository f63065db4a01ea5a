"""An experiment that could not run says so, and is never counted as evidence."""

import torch

from tests.harness import Model, batches, fit, mse


def test_wider_type_that_the_step_refuses_is_neither_finite_nor_failing():
    def step(model, batch):
        assert batch[0].dtype is torch.float32
        return mse(model, batch) + batch[0].abs().log().mean()  # origin

    triage = fit(Model(step), batches(spoil=3, value=0.0)).located("nonfinite_forward").evidence["triage"]
    assert triage == "finite without row 2; fp64 could not be tried (the replay raised AssertionError instead)"


def test_rows_that_cannot_be_left_out_are_not_said_to_cure_it():
    def step(model, batch):
        return mse(model, batch) + batch[0].view(8, 4).abs().log().mean()  # origin

    triage = fit(Model(step), batches(spoil=3, value=0.0)).located("nonfinite_forward").evidence["triage"]
    assert triage.startswith("leaving out row 2 could not be tried (the replay raised RuntimeError instead)")


def test_replay_that_raises_does_not_make_a_harmless_row_harmful():
    def step(model, batch):
        x, y = batch
        assert model.index != 3 or x.isnan().any() == y.isnan().any()  # true of the data, and of no single row
        return (model.net(x) - y.nan_to_num()).square().mean()

    data = batches(spoil=3)
    data[3][1][5] = torch.nan  # marks a missing target
    finding = fit(Model(step), data).only("nonfinite_input")
    assert finding.samples == (2,) and "which of these rows do harm was not tried" in finding.notes[-1]
