"""Memory from `torch.empty` may hold NaN. It is to blame only if it is used as it was found."""

import pytest
import torch
import torch.distributed as dist

from tests.distributed.launch import launch, result_of
from tests.distributed.test_ddp import ddp
from tests.harness import DEVICE, Model, batches, fit, line_of


@pytest.fixture(autouse=True)
def empty_tensors_hold_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("accumulates", [False, True])
def test_rows_that_were_never_filled_are_blamed_on_the_allocation(dtype, accumulates):
    def step(model, batch):
        scores = torch.empty(8, 1, dtype=dtype, device=DEVICE)  # origin
        filled = 6 if model.index == 3 else 8
        scores[:filled] = model.net(batch[0])[:filled].to(dtype)
        if accumulates:
            scores += 1
        return scores.abs().mean()

    assert "torch.zeros" in fit(Model(step)).located("nonfinite_forward").help


def test_nan_that_is_copied_in_keeps_its_cause():
    def step(model, batch):
        scores = batch[0].new_empty(16, 1)
        scores[:8] = model.net(batch[0]) * batch[0].abs().sum(1, keepdim=True).log()  # origin
        return scores[:8].mean()

    fit(Model(step), batches(spoil=3, value=0.0)).located("nonfinite_forward")


def test_allocation_is_not_blamed_for_what_an_outside_kernel_wrote():
    def step(model, batch):
        weights = torch.empty(8, 4)
        weights.numpy()[:] = batch[0].tolist()
        return (model.net(torch.ones_like(batch[0])) * weights.to(DEVICE)).mean()

    finding = fit(Model(step), batches(spoil=3)).only("nonfinite_forward")
    assert (finding.certainty, finding.origin) == ("unlocated", None)


def sharing(rank, collective):
    def step(model, batch):
        mine = batch[0] / batch[0].norm(dim=1, keepdim=True)  # origin
        if collective == "all_gather":
            parts = [torch.empty_like(mine) for _ in range(2)]
            dist.all_gather(parts, mine)
        else:
            parts = [mine if rank else torch.empty_like(mine)]
            dist.broadcast(parts[0], 1)
        return model.net(torch.cat(parts)).mean()

    torch.use_deterministic_algorithms(True, warn_only=True)
    return result_of(ddp(Model(step), batches(spoil=3 if rank else None, value=0.0, seed=rank)))


@pytest.mark.parametrize("collective", ["all_gather", "broadcast"])
def test_allocation_is_not_blamed_for_what_a_collective_wrote(collective):
    for result in launch(sharing, collective)[0]:
        (finding,) = result.alarms
        assert finding.rank == 1 and "# origin" in line_of(finding.origin)
