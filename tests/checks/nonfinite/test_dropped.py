"""Steps that swap a loss which is not finite for nothing."""

import pytest
import torch

from tests.frontends.loop.launch import run
from tests.harness import Model, assert_untouched, batches, fit, mse

WAYS = {"None": lambda model: None, "zero": lambda model: sum(0 * p.sum() for p in model.parameters())}


def dropping(instead, is_bad):
    def step(model, batch):
        loss = (mse(model, batch) - 1e6 * is_bad(model.index)).sqrt()  # origin
        return loss if loss.isfinite() else instead(model)

    return Model(step)


@pytest.mark.parametrize("way", WAYS)
def test_ten_in_a_row_are_one_warning_with_the_line(way):
    finding = fit(dropping(WAYS[way], lambda index: index >= 25), batches(120)).located("nonfinite_forward", "warning")
    assert finding.batch_idx < 25 + 30 and "10 times in a row" in " ".join(finding.notes)


@pytest.mark.parametrize("way", WAYS)
def test_a_few_in_a_row_are_the_programs_own_business(way):
    assert_untouched(lambda: dropping(WAYS[way], lambda index: index % 12 > 3), batches(60))


def test_steps_that_wait_with_finite_losses_are_no_fault():
    assert_untouched(
        lambda: Model(lambda m, b: None if mse(m, b) < torch.inf and m.index < 40 else mse(m, b)), batches(50)
    )


def test_plain_loop_that_goes_round_its_backward():
    result = run(
        """
        from kit import adam, loader, network
        model, data = network(), list(loader()) * 8
        optimizer = adam(model)
        for number, (x, y) in enumerate(data):
            loss = (model(x).square().mean() - 1e6 * (number > 20)).sqrt()  # origin
            if not loss.isfinite():
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        """
    )
    assert result.blamed == {("nonfinite_forward", True)}, result.output
