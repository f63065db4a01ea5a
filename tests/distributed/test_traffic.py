"""What one rank sends, receives and asks of the store grows with the logarithm of the world's size."""

import random
from collections import Counter

import pytest
import torch.distributed as dist

from lightning_gradguard import Finding
from lightning_gradguard.distributed.gloo import GlooCommunicator
from lightning_gradguard.distributed.links import partners
from tests.distributed.launch import launch

FRAME = 256  # bytes


def finding_of(rank, size):
    """About 100 KB as JSON. The last rank's is the only one that is located."""
    numbers = random.Random(rank)
    certainty = "reproduced" if rank == size - 1 else "unlocated"
    evidence = {"history": [numbers.random() for _ in range(4000)]}
    return Finding("gradient_spike", "warning", "a spike", "help", certainty, rank=rank, evidence=evidence)


def counting(rank):
    dist.init_process_group("gloo")
    peers = GlooCommunicator(patience=60)
    peers.open()
    opened = Counter(peers.traffic)
    total = peers.total([1, rank, 0.1 * rank], 7)
    exchanged = Counter(peers.traffic)
    peers.begin_round()
    chosen = peers.choose(finding_of(rank, peers.world_size))
    peers.settle()
    diagnosis = peers.traffic - exchanged
    long_row = peers.total([rank * column for column in range(50)], 8)
    dist.barrier()
    is_best = chosen == finding_of(peers.world_size - 1, peers.world_size)
    return total, long_row, is_best, exchanged - opened, diagnosis


@pytest.mark.parametrize(("size", "hops"), [(2, 1), (4, 2), (7, 4), (8, 3), (16, 4)])
def test_messages_and_bytes_of_the_busiest_rank(size, hops):
    results, _ = launch(counting, ranks=size, timeout=180)
    totals, long_rows, are_best, exchanges, diagnoses = zip(*results, strict=True)
    ranks = sum(range(size))
    assert totals[0] == pytest.approx([size, ranks, 0.1 * ranks]) and totals == totals[:1] * size
    assert long_rows == ([ranks * column for column in range(50)],) * size and all(are_best)
    exchange, diagnosis = ({key: max(c[key] for c in counts) for key in counts[0]} for counts in (exchanges, diagnoses))
    print(f"\n{size} ranks: exchange {exchange}, diagnosis {diagnosis}")
    assert exchange == {"messages": hops, "bytes": hops * FRAME}
    assert (diagnosis["messages"], diagnosis["bytes"]) == (3 * hops, 3 * hops * FRAME)
    assert diagnosis["store requests"] <= 7 and diagnosis["store bytes"] < 100_000
    assert sum(counts["store bytes"] > 50_000 for counts in diagnoses) == 1  # only the winner posts


@pytest.mark.parametrize("size", [2, 3, 12, 4096, 5000])
def test_links_are_mutual_and_few(size):
    links = [partners(rank, size) for rank in range(size)]
    assert all(rank in links[peer] for rank in range(size) for peer in links[rank])
    assert max(map(len, links)) == (size - 1).bit_length()
