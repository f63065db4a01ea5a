"""Several models, threads and ranks in plain loops: each is guarded, none is held, and none waits for nothing."""

import sys
import threading
from collections import Counter

import pytest
import torch
from torch import nn

from lightning_gradguard import LoopGuard
from tests.frontends.loop.launch import run

HEAD = """
import gc, os, sys, threading, time, weakref, torch
import torch.distributed as dist
from kit import DEVICE, adam, loader, network, report
from lightning_gradguard import LoopGuard
guard = LoopGuard(ACTION) if "--announced" in sys.argv else None
rank = int(os.environ.get("RANK", 0))
"""
routes = pytest.mark.parametrize("announced", [False, True], ids=["gradguard run", "LoopGuard"])


def guarded(source, announced, *arguments, action="raise", ranks=1):
    head = HEAD.replace("ACTION", repr(action))
    if announced:
        return run(head + source, "--announced", *arguments, guard=None, ranks=ranks)
    return run(head + source, *arguments, guard=["--action", action], ranks=ranks)


def by_variables(guard, models, optimizers, x):
    for model, optimizer in zip(models, optimizers, strict=True):
        guard.begin_step(x)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def by_index(guard, models, optimizers, x):
    for member in range(len(models)):
        guard.begin_step(x)
        optimizers[member].zero_grad()
        models[member](x).square().mean().backward()
        optimizers[member].step()


@pytest.mark.parametrize("take_turns", [by_variables, by_index])
def test_calls_for_an_update_do_not_grow_with_the_number_of_models(take_turns):
    def calls_for(members):
        models = [nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)) for _ in range(members)]
        optimizers, calls = [torch.optim.SGD(model.parameters()) for model in models], Counter()
        with LoopGuard() as guard:
            for number, x in enumerate(torch.randn(8, 8, 4)):
                sys.setprofile((lambda frame, event, argument: calls.update([event])) if number >= 5 else None)
                take_turns(guard, models, optimizers, x)
            sys.setprofile(None)
        assert guard.findings == []
        return calls.total() / members

    assert calls_for(70) <= 1.05 * calls_for(3)


@routes
def test_one_member_of_an_ensemble_is_named_and_skipped(announced):
    source = """
models = [network() for _ in range(3)]
optimizers = [adam(model) for model in models]
for x, y in loader():
    for member in range(3):
        guard and guard.begin_step(x, y)
        optimizers[member].zero_grad()
        (models[member](x) - (y + abs(member - 1)).log()).square().mean().backward()  # origin
        optimizers[member].step()
report(*models)
"""
    result = guarded(source, announced, action="skip")
    assert (result.blamed, result.value("finite")) == ({("nonfinite_forward", True)}, "True"), result.output
    assert {name.partition(".")[0] for name in result.alarms[0]["parameters"]} == {"models[1]"}


def test_each_thread_is_guarded_by_itself():
    source = """
class Server:
    def __init__(self):
        self.models = [network() for _ in range(2)]
        self.optimizers, self.failed = [adam(model) for model in self.models], []

    def train(self, client):
        try:
            for x, y in list(loader(nan=client == 1)) * 5:
                self.optimizers[client].zero_grad()
                (self.models[client](x) - y).square().mean().backward()
                self.optimizers[client].step()
        except RuntimeError:
            self.failed.append(client)

server = Server()
threads = [threading.Thread(target=server.train, args=(client,)) for client in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print("failed", server.failed)
report(*server.models)
"""
    result = guarded(source, False)
    assert (result.value("failed"), result.value("finite"), len(result.alarms)) == ("[1]", "True", 1), result.output


TRAIN = """
def train():
    model, data = network(), loader()
    optimizer = adam(model)
    for epoch in range(2):
        for x, y in data:
            guard and guard.begin_step(x, y)
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    return [weakref.ref(part) for part in (model, model[0].weight, optimizer, data, x)]
"""


def test_finished_model_is_freed_at_once():
    source = f"{TRAIN}train()\ngc.disable()\nprint('alive', [part() is not None for part in train()])"
    result = guarded(source, False, "--fixed")
    assert result.value("alive") == str([False] * 5), result.output


def test_finished_model_is_freed_while_its_guard_is_open():
    source = f"{TRAIN}parts = train()\ngc.collect()\nprint('alive', [part() is not None for part in parts])"
    assert guarded(source, True, "--fixed").value("alive") == str([False] * 5)


def test_weights_are_scanned_when_their_loop_ends():
    source = """
model = network()
optimizer = adam(model)
for index, (x, y) in enumerate(loader()):
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
    model[0].bias.data /= index != 7
print("saving")
"""
    result = guarded(source, False, "--fixed")
    assert (result.code, result.alarms[0]["kind"]) == (1, "nonfinite_state") and "\nsaving" not in result.output


DDP = """
dist.init_process_group("gloo")
model, probe = network(), network()
probe_optimizer = adam(probe) if rank == 0 else None
wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), adam(model)
{before}
for index, (x, y) in enumerate(list(loader())[rank::2] * 2):
    guard and guard.begin_step(x, y)
    optimizer.zero_grad()
    (wrapped(x) - y.log()).square().mean().backward()  # origin
    {between}
    optimizer.step()
    {after}
{end}
torch.manual_seed(0)
report(model)
dist.barrier()
"""
PROBE = "rank or (probe_optimizer.zero_grad(), probe(x{}).sum().backward(), probe_optimizer.step())"
HABITS = {
    "slow to start": {"before": "time.sleep(6 * (rank == 0))"},
    "probe after the update": {"after": PROBE.format("")},
    "probe before the update": {"between": PROBE.format("")},
    "guard closed early": {"after": "if guard and rank == 0 and index == 4: guard = guard.close()"},
    "guard closed before a barrier": {"end": "rank or (guard and guard.close(), time.sleep(4))"},
}


def ddp_program(**parts):
    return DDP.format(**dict.fromkeys(("before", "between", "after", "end"), "") | parts)


@pytest.mark.parametrize("habit", HABITS)
def test_ranks_still_agree_and_nothing_stalls(habit):
    result = guarded(ddp_program(**HABITS[habit]), True, action="skip", ranks=2)
    assert result.codes == [0, 0], result.output
    assert ("nonfinite_forward", True) in result.blamed, result.output
    assert len(set(result.weights)) == 1 or habit == "guard closed early"  # that rank is unguarded from then on
    assert {finding["kind"] for finding in result.alarms} <= {"nonfinite_forward", "nonfinite_backward"}


@routes
def test_fault_in_one_ranks_own_model_is_skipped_there_alone(announced):
    source = ddp_program(between=PROBE.format(" / (index != 3)"))
    result = guarded(
        source + "print('probe', probe[0].weight.isfinite().all().item())", announced, "--fixed", action="skip", ranks=2
    )
    assert result.codes == [0, 0] and result.output.count("probe True") == 2, result.output
    assert len(set(result.weights)) == 1 and [finding["rank"] for finding in result.alarms] == [0]


@routes
def test_uneven_inputs_under_join(announced):
    source = """
dist.init_process_group("gloo")
wrapped = torch.nn.parallel.DistributedDataParallel(network())
optimizer = adam(wrapped)
with wrapped.join():
    for x, y in list(loader())[: 4 + 3 * rank]:
        guard and guard.begin_step(x, y)
        optimizer.zero_grad()
        (wrapped(x) - y).square().mean().backward()
        optimizer.step()
dist.barrier()
"""
    result = guarded(source, announced, "--fixed", ranks=2)
    assert (result.codes, result.findings) == ([0, 0], []), result.output


def test_slow_backward_after_point_to_point_calls_is_no_deadlock():
    source = """
import functools
dist.init_process_group("gloo")
wrapped = torch.nn.parallel.DistributedDataParallel(network())
optimizer = adam(wrapped)
dist.monitored_barrier()
for index, (x, y) in enumerate(loader(sampler=range(dist.get_rank(), 61 + dist.get_rank()))):
    with wrapped.no_sync():
        loss = wrapped(x).square().mean()
        if (rank, index) == (0, 4):
            loss.register_hook(functools.partial(next, map(time.sleep, [5])))
        loss.backward()
    dist.all_reduce(loss.detach())
    wrapped(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
"""
    result = guarded(source, False, "--fixed", ranks=3)
    assert (result.codes, result.alarms) == ([0] * 3, []), result.output


def test_gradients_that_another_thread_has_begun_to_write_are_not_read():
    """torch does not lock `.grad`, so such a read can corrupt the heap."""
    readers = []

    class Watched(nn.Parameter):
        @property
        def grad(self):
            readers.append(threading.current_thread())
            return super().grad

    own, other = nn.Linear(2, 1), nn.Linear(2, 1, bias=False)
    other.weight = Watched(other.weight.detach())
    optimizer, idle = (torch.optim.SGD(model.parameters(), lr=0.1) for model in (own, other))
    with LoopGuard(optimizers=[optimizer, idle]) as guard:
        for x in torch.randn(1, 4, 2):
            guard.begin_step(x)
            own(x).sum().backward()
            assert threading.main_thread() in readers
            (thread := threading.Thread(target=lambda x=x: other(x).sum().backward())).start()
            thread.join()
            readers.clear()
            own(x).sum().backward()
            optimizer.step()
    assert readers == []
