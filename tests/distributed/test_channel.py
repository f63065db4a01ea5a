"""The guard's channel never ends or hangs a job."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_gradguard import GradGuard
from lightning_gradguard.distributed.communicator import ChannelLost
from lightning_gradguard.distributed.gloo import GlooCommunicator
from tests.distributed.launch import launch, result_of
from tests.distributed.test_ddp import ddp, one_rank_fails, the_one
from tests.harness import Model, batches, mse, reports


def with_default_backend(rank):
    dist.init_process_group()
    return one_rank_fails(rank, "unused_parameters")


@pytest.mark.unsimulated(reason="with no backend for the CPU, Lightning needs NCCL")
def test_peer_is_freed_under_the_default_backend():
    (peer, failed), _ = launch(with_default_backend)
    assert peer.error is not None and failed.alarms[0].summary in peer.text


def with_debug_settings(rank):
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    dist.set_debug_level_from_env()
    dist.init_process_group("gloo")
    # Given a group that this level has wrapped, DDP's constructor crashes torch 2.13, with no guard too.
    dist.set_debug_level(dist.DebugLevel.OFF)
    wrapper = {"process_group": dist.new_group()}

    class Debugged(Model):
        def on_fit_start(self):
            dist.set_debug_level(dist.DebugLevel.DETAIL)

        def on_train_start(self):
            dist.set_debug_level(dist.DebugLevel.OFF)

        def on_before_optimizer_step(self, optimizer):
            time.sleep(1.5 * ((self.global_step, rank) == (1, 0)))

    return result_of(ddp(Debugged(), batches(spoil=3 if rank else None, seed=rank), GradGuard("skip"), wrapper))


def test_channel_works_under_torchs_debug_settings():
    assert the_one(*launch(with_debug_settings), "nonfinite_input", 1, error=None).samples == (2,)


def partly_guarded(rank, guarded_in_each_fit):
    began = time.monotonic()
    fits = [ddp(Model(), batches(seed=rank), None if rank in guarded else False) for guarded in guarded_in_each_fit]
    return [result_of(outcome) for outcome in fits], time.monotonic() - began


def test_job_trains_when_only_some_ranks_have_the_guard():
    guarded_in_each_fit = [{0}, {0, 1, 2}, {1, 2}, {0, 1}, {0, 1, 2}]
    results, printed = launch(partly_guarded, guarded_in_each_fit, ranks=3)
    for rank, (fits, seconds) in enumerate(results):
        assert seconds < 30  # which is how long a rank waits for one that has not announced itself
        for result, guarded in zip(fits, guarded_in_each_fit, strict=True):
            assert (result.error, result.steps) == (None, 6), printed
            said = ["only some ranks have the guard" in finding.summary for finding in result.findings]
            assert said == [True] * (rank in guarded and len(guarded) < 3), printed


def attempt(rank, port, number):
    def step(model, batch):
        gate = model.net(batch[0]).sigmoid()
        if (number, rank, model.index) == (0, 1, 1):
            gate.add_(1)
        return gate.square().mean()

    class Late(Model):
        def on_before_optimizer_step(self, optimizer):
            time.sleep((self.global_step, rank) == (3, 0))

    os.environ |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(port)}
    return result_of(ddp(Late(step), batches(seed=rank)))


@pytest.mark.skipif(not hasattr(dist.TCPStore, "list_keys"), reason="this torch cannot list a store's keys")
def test_restart_does_not_inherit_the_last_attempts_failure():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun's agent does
    assert all(result.error for result in launch(attempt, store.port, 0)[0])
    for key in store.list_keys():
        if "gradguard" not in key:  # torch's own hold old addresses, which make a real restart a race
            store.delete_key(key)
    assert any(key.endswith("failure") for key in store.list_keys())
    assert [(r.error, r.steps, r.findings) for r in launch(attempt, store.port, 1)[0]] == [(None, 6, [])] * 2


def with_a_judge_on_the_first_rank(rank):
    class Judged(Model):
        def on_fit_start(self):
            if rank == 0:
                self.judge = nn.Linear(4, 1).requires_grad_(False)

    model = Judged(optimizers=lambda model: torch.optim.SGD(model.net.parameters(), lr=0.01))
    guard = GradGuard(log_statistics=True, log_depth=1)
    return result_of(ddp(model, batches(seed=rank), guard, logger=CSVLogger("."), log_every_n_steps=2))


def test_ranks_may_differ_in_their_modules():
    results, printed = launch(with_a_judge_on_the_first_rank)
    assert [(result.error, result.steps, result.findings) for result in results] == [(None, 6, [])] * 2, printed


def unequal_rows(rank):
    dist.init_process_group("gloo")
    peers = GlooCommunicator(patience=20)
    peers.open()
    with pytest.raises(ChannelLost) as raised:
        peers.total([1.0] * (40 if rank == 2 else 3), 0)
    dist.barrier()
    return "differ in length" in str(raised.value), peers.in_agreement, peers.total([5], 1)


def test_rows_of_unequal_length_cost_the_channel_and_not_the_process():
    assert launch(unequal_rows, ranks=3)[0] == [(True, False, [5])] * 3


def reducing_in_a_subgroup(rank):
    """Ranks 1 and 2 share a count, which is zero in one batch. Rank 0's never is."""

    class Grouped(Model):
        def on_fit_start(self):
            self.group, _ = dist.new_subgroups_by_enumeration([[0], [1, 2]])

    def step(model, batch):
        count = torch.tensor([4.0, 2.0, -2.0 if model.index == 3 else 2.0][rank])
        return mse(model, batch) / functional.all_reduce(count, "sum", model.group)  # origin

    return result_of(ddp(Grouped(step), batches(seed=rank), GradGuard("skip")))


def test_replayed_functional_collective_keeps_to_its_group():
    finding = the_one(*launch(reducing_in_a_subgroup, ranks=3), "nonfinite_forward", 1, error=None)
    assert finding.certainty == "reproduced" and not finding.evidence.get("guessed")


def logging_to_a_new_version(rank):
    data = batches(spoil=3 if rank else None, seed=rank)
    return result_of(ddp(Model(), data, logger=CSVLogger(f"logs{rank}")))


def test_reports_go_to_the_first_ranks_log_dir():
    launch(logging_to_a_new_version)
    assert [path.parts[0] for path in reports()] == ["logs0"]


def has_network_namespaces():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    cable = ["unshare", "-rn", "ip", "link", "add", "cable0", "type", "veth", "peer", "name", "cable1"]
    return subprocess.run(cable, capture_output=True, check=False).returncode == 0


def test_two_hosts_find_each_other_by_the_route_to_the_store():
    if not has_network_namespaces():
        pytest.skip("network namespaces cannot be made here")
    command = ["unshare", "-rn", sys.executable, str(Path(__file__).with_name("two_hosts.py"))]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert sorted(done.stdout.splitlines()) == ["rank 0: [3.0]", "rank 1: [3.0]"], done.stderr
