"""`rewind=True` on several ranks, and in a plain loop."""

import pytest
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from benchmarks.loopback import placement
from lightning_gradguard import GradGuard
from tests.checks.programs import Regressor, loader_of, records
from tests.distributed.launch import launch, result_of
from tests.distributed.test_sharded import NEEDS_CPU_STREAMS
from tests.frontends.loop.launch import run
from tests.harness import fit


class Recorded(Regressor):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.last = float(outputs["loss"])


class Sharded(Recorded):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def damaged_by_the_second_rank(rank, is_sharded, factor):
    x, label, y = records(16 * 200, seed=rank)
    y[16 * 100 : 16 * 106] *= factor if rank else 1
    model, strategy = (Sharded(), ModelParallelStrategy(2, 1)) if is_sharded else (Recorded(), "ddp")
    options = {**placement(), "strategy": strategy, "use_distributed_sampler": False}
    outcome = fit(model, loader_of(x, label, y), GradGuard(rewind=True), **options)
    return result_of(
        outcome, lambda _: [getattr(p, "_local_tensor", p).tolist() for p in model.parameters()]
    ), model.last


@pytest.mark.slow
@pytest.mark.parametrize("factor", [-30, 1e4])
@pytest.mark.parametrize(
    "is_sharded",
    [False, pytest.param(True, marks=[NEEDS_CPU_STREAMS, pytest.mark.unsimulated(reason="FSDP is not simulated")])],
)
def test_ranks_rewind_together(is_sharded, factor):
    results, printed = launch(damaged_by_the_second_rank, is_sharded, factor)
    spans = [[f.evidence["rewound"] for f in result.findings if f.kind == "rewind"] for result, _ in results]
    assert spans[0] and spans[0] == spans[1] and spans[0][0]["to"] <= 100, printed
    assert printed.count("warning[rewind]") == len(spans[0]) and "internal_error" not in printed, printed
    assert all(result.error is None and result.steps == 200 and last < 0.2 for result, last in results), printed
    assert is_sharded or results[0][0].state == results[1][0].state


LOOP = """
    import copy
    from kit import *

    x = torch.randn(16 * 200, 4, device=DEVICE)
    y = x.sum(1, keepdim=True)
    if not FIXED:
        y[16 * 140 : 16 * 150] *= -30
    model = network()
    average = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    for inputs, targets in DataLoader(TensorDataset(x, y), batch_size=16):
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        for old, new in zip(average.parameters(), model.parameters()):
            old.lerp_(new.detach(), 0.03)
    print("loss", (average(x[:1000]) - y[:1000]).square().mean().item())
    report(model, average)
"""


def test_plain_loop_is_rewound_with_its_moving_average():
    fixed, broken, guarded = run(LOOP, "--fixed", guard=None), run(LOOP, guard=None), run(LOOP, guard=["--rewind"])
    assert guarded.code == 0 and "rewind" in [finding["kind"] for finding in guarded.alarms], guarded.output
    assert float(guarded.value("loss")) < 1.5 * float(fixed.value("loss")) < float(broken.value("loss")) / 2
    assert run(LOOP, "--fixed", guard=["--rewind"]).weights == fixed.weights
