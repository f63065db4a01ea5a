"""One answer for the whole job, the same decision on every rank, and no hang."""

import itertools
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from benchmarks.loopback import placement
from lightning_gradguard import GradGuard, GradientMonitor
from tests.distributed.launch import launch, result_of
from tests.harness import FIXED_SCALE, Model, batches, column, fit, fp16, line_of, mse, normed, reports, scheduled


def ddp(model, data, guard=None, wrapper=None, **options):
    strategy = DDPStrategy(**(wrapper or {}))
    options |= {**placement(), "strategy": strategy, "use_distributed_sampler": False}
    return fit(model, data, guard, **options)


def the_one(results, printed, kind, rank, error="GradGuardError"):
    """Every rank has the same finding, there is one on disk, and it was printed once."""
    for result in results:
        assert [(f.kind, f.rank) for f in result.alarms] == [(kind, rank)], (result.findings, result.text, printed)
        assert result.error == error, result.text
    assert len(reports()) == 1 and printed.count(f"[{kind}]:") == 1
    finding = results[0].alarms[0]
    assert finding.origin is None or "# origin" in line_of(finding.origin)
    return finding


def length(model, batch):
    return model.net(batch[0]).square().sum(1).sqrt().mean()  # origin


def no_slope_on_last_rank(rank, wrapper, options):
    last = rank == int(os.environ["WORLD_SIZE"]) - 1
    data = batches(8, spoil=4 if last else None, value=0.0, seed=rank)
    return result_of(ddp(Model(length, net=nn.Linear(4, 3, bias=False)), data, None, wrapper, **options))


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        ({}, {"accumulate_grad_batches": 3}),
        ({"gradient_as_bucket_view": True}, {}),
        ({"static_graph": True}, {}),
        ({"find_unused_parameters": True}, {}),
    ],
)
def test_origin_survives_the_all_reduce(wrapper, options):
    finding = the_one(*launch(no_slope_on_last_rank, wrapper, options), "nonfinite_backward", 1)
    assert (finding.batch_idx, finding.samples, finding.origin.op) == (4, (2,), "sqrt") and finding.host


def test_four_ranks():
    assert the_one(*launch(no_slope_on_last_rank, {}, {}, ranks=4), "nonfinite_backward", 3).world_size == 4


def needs_its_peers(rank):
    def step(model, batch):
        own = model.net(batch[0])
        gathered = model.all_gather(own, sync_grads=True)
        count = batch[1].ne(0).sum()
        dist.all_reduce(count)
        model.log("count", count.float(), sync_dist=True)
        dist.barrier()
        # A replay that took its own rows for its peer's would find a distance of zero here.
        distance = (gathered[0] - gathered[1]).square().sum(1).sqrt().mean()
        return distance + (own / batch[1]).mean() / count  # origin

    data = batches(seed=rank)
    data[3][1][5] *= rank == 0
    return result_of(ddp(Model(step), data))


def test_step_with_collectives_of_its_own():
    assert the_one(*launch(needs_its_peers), "nonfinite_forward", 1).samples == (5,)


def skipping(rank, half, kind, spoiled, wrapper):
    optimizers = scheduled(torch.optim.AdamW, **{kind: True})

    def run(data, guard):
        torch.manual_seed(0)
        options = fp16(**FIXED_SCALE) if half else {}
        return result_of(ddp(Model(optimizers=optimizers, net=normed()), data, guard, wrapper, **options))

    data = batches(7, spoil=spoiled if rank == 1 else None, seed=rank)
    return run(data, GradGuard("skip", hold_scheduler=True)), run(data[:spoiled] + data[spoiled + 1 :], False)


def assert_as_if_never_seen(results):
    for skipped, never_seen in results:
        assert skipped.error is None and [f.kind for f in skipped.alarms] == ["nonfinite_input"], skipped.text
        assert skipped.state == never_seen.state
        assert skipped.steps == never_seen.steps + 1
    first, second = ({k: v for k, v in pair[0].state.items() if "running" not in k} for pair in results)
    assert first == second


@pytest.mark.parametrize("kind", ["fused", "foreach"])
@pytest.mark.parametrize("half", [False, True])
def test_skip_ends_as_if_the_batch_had_not_come(half, kind):
    results, printed = launch(skipping, half, kind, 3, {})
    assert_as_if_never_seen(results)
    assert printed.count("skipped 1 optimizer step") == 1


@pytest.mark.parametrize("option", ["static_graph", "gradient_as_bucket_view", "find_unused_parameters"])
def test_skip_of_the_very_first_batch(option):
    assert_as_if_never_seen(launch(skipping, False, "foreach", 0, {option: True})[0])


def bad_loss_alone(rank):
    def step(model, batch):
        return mse(model, batch) + batch[1][0].abs().log().sum()  # origin

    data = batches(seed=rank)
    data[2][1][0] *= rank == 0
    return result_of(ddp(Model(step), data, GradGuard("skip")))


def test_bad_loss_with_finite_gradients_is_skipped_on_every_rank():
    results, printed = launch(bad_loss_alone)
    the_one(results, printed, "nonfinite_forward", 1, error=None)
    assert results[0].state == results[1].state


def one_rank_fails(rank, fault):
    def step(model, batch):
        gate = model.net(batch[0]).sigmoid()
        head = model.head(gate)
        if rank == 1 and model.index == 3:
            if fault == "unused_parameters":
                return gate.mean()
            if fault == "graph_cut":
                return head.argmax(1).float().mean()  # origin
            if fault == "rewrapped":
                return torch.tensor([head.mean()], requires_grad=True).sum()  # origin
            gate.mul_(2)  # origin
        return head.mean()

    result = result_of(ddp(Model(step, head=nn.Linear(1, 2)), batches(seed=rank)))
    # The failed rank stays alive, as one with a slow exit handler would, so only the guard can free its peer.
    Path(f"done{rank}").touch()
    while not Path("done0").exists():
        time.sleep(0.05)
    return result


@pytest.mark.parametrize("fault", ["unused_parameters", "graph_cut", "rewrapped", "inplace_conflict"])
def test_fault_on_one_rank_does_not_leave_its_peer_waiting(fault):
    (peer, failed), _ = launch(one_rank_fails, fault)
    (finding,) = failed.alarms
    assert (finding.kind, finding.rank, finding.batch_idx) == (fault.replace("rewrapped", "graph_cut"), 1, 3)
    assert (
        finding.parameters == ("head.weight", "head.bias")
        if finding.origin is None
        else "# origin" in line_of(finding.origin)
    )
    assert peer.error is not None and finding.summary in peer.text
    assert len(reports()) == 1


def silent_cut(rank):
    model = Model(lambda m, b: mse(m, b) + m.head(b[0]).mean().item(), head=nn.Linear(4, 1))  # origin
    return result_of(ddp(model, batches(12, seed=rank), wrapper={"find_unused_parameters": True}))


def test_warning_that_every_rank_sees_is_given_once():
    results, printed = launch(silent_cut)
    assert all([f.kind for f in result.alarms] == ["graph_cut"] and result.error is None for result in results)
    assert len(reports()) == 1 and printed.count("[graph_cut]") == 1


def no_channel(rank):
    class Unplugged(Model):
        def on_fit_start(self):
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"

    return result_of(ddp(Unplugged(), batches(spoil=3 if rank else None, seed=rank), GradGuard("skip")))


def test_job_runs_when_the_channel_cannot_be_opened():
    results, printed = launch(no_channel)
    assert all(result.error is None and result.steps == 6 for result in results)
    assert results[0].state == results[1].state
    assert printed.count("connecting to the other") == 1 and "[nonfinite_input]" in printed


def killed_in_diagnosis(rank):
    def step(model, batch):
        if rank == 1 and Path(mark := f"ran{model.index}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            Path(mark).touch()
        return mse(model, batch)

    return result_of(ddp(Model(step), batches(spoil=3 if rank else None, seed=rank), GradGuard(time_limit=2)))


def test_rank_killed_mid_diagnosis_leaves_no_peer_waiting():
    (survivor,), _ = launch(killed_in_diagnosis, may_die=[1])
    assert survivor.error == "GradGuardError" and survivor.steps == 3
    assert survivor.alarms[-1].certainty == "unlocated"


def uneven_steps(rank):
    def step(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch))
        for _ in range(1 + (rank == 1 and model.index == 2)):
            model.optimizers().step()

    return result_of(ddp(Model(step, manual=True), batches(seed=rank), GradGuard(time_limit=1)))


def test_ranks_that_step_at_different_points_are_not_hung():
    results, printed = launch(uneven_steps)
    assert all(result.error is None for result in results) and "agreeing with the other ranks" in printed


def counting_collectives(rank, guarded):
    marks = []

    def step(model, batch):
        marks.append(len(calls))
        return mse(model, batch)

    class Counter(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                calls.append(func)
            return func(*args, **(kwargs or {}))

    calls = []
    with Counter():
        ddp(Model(step), batches(20, seed=rank), None if guarded else False, accumulate_grad_batches=2)
    return [after - before for before, after in itertools.pairwise(marks[8:])]


def test_no_collective_is_added_to_torchs_groups():
    plain, guarded = (launch(counting_collectives, flag)[0][0] for flag in (False, True))
    assert guarded == plain and len(plain) == 11 and any(plain)


def logging_norms(rank):
    class Measuring(Model):
        def on_before_optimizer_step(self, optimizer):
            self.log("true", nn.utils.get_total_norm([p.grad for p in self.parameters()]))

    logger = CSVLogger(".", name="logs", version=0)
    ddp(Measuring(), batches(seed=rank), GradientMonitor(), logger=logger, log_every_n_steps=1)


def test_logged_norm_is_the_replicas_own():
    launch(logging_norms)
    assert column("gradguard/grad_norm") == pytest.approx(column("true"), rel=1e-5) and len(column("true")) == 6


def compressed(rank, own_hook):
    def remember(state, bucket):
        state.total = state.total + bucket.buffer().sum()
        return default_hooks.allreduce_hook(None, bucket)

    class Compressing(Model):
        def on_train_start(self):
            power_sgd = powerSGD_hook.PowerSGDState(None, 1, 2), powerSGD_hook.powerSGD_hook
            state, hook = (SimpleNamespace(total=0), remember) if own_hook else power_sgd
            self.trainer.strategy.model.register_comm_hook(state, hook)

    model = Compressing(net=nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 1)))
    return result_of(ddp(model, batches(10, spoil=5 if rank else None, seed=rank), GradGuard("skip")))


@pytest.mark.parametrize(
    ("own_hook", "said"),
    [
        pytest.param(
            False, "PowerSGD hook was reset", marks=pytest.mark.unsimulated(reason="futures hold host tensors")
        ),
        (True, "hook, stays poisoned"),
    ],
)
def test_state_of_a_communication_hook_is_reset_or_named(own_hook, said):
    results, printed = launch(compressed, own_hook)
    assert [(result.error, result.steps, len(result.alarms)) for result in results] == [(None, 10, 1)] * 2, printed
    assert said in results[1].alarms[0].weights and results[0].state == results[1].state
