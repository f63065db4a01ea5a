"""The guard's own channel between ranks."""

import torch.distributed as dist

from lightning_gradguard.distributed.gloo import GlooCommunicator
from tests.distributed.launch import launch

FITS = 60


def short_fits(rank):
    dist.init_process_group("gloo")
    totals = []
    for _ in range(FITS):
        ranks = GlooCommunicator(patience=20)
        ranks.open()
        totals.append([ranks.total([rank + step] * length, step) for step, length in enumerate((2, 3, 2))])
        ranks.close()
    return totals


def test_sums_are_right_and_closing_just_after_one_does_not_hang():
    results, _ = launch(short_fits, timeout=40)
    assert results == [[[[1, 1], [3, 3, 3], [5, 5]]] * FITS] * 2
