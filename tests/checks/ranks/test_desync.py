"""Ranks that wait for each other end with an answer, and a rank that is only slow is left alone."""

import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from lightning_gradguard import GradGuard
from tests.checks.ranks.test_drift import assert_healthy, both_ways
from tests.distributed.launch import launch, result_of
from tests.distributed.test_ddp import ddp
from tests.harness import DEVICE, Model, batches, line_of, mse, reports

SLOW = 5  # seconds: well over what it takes to find a deadlock


def the_desync(program, *arguments, ranks=2):
    results, printed = launch(program, *arguments, ranks=ranks, timeout=60)
    for result in results:
        # Older releases of Lightning do not keep the ranks' batches in step, so the guard's links may give way first.
        kinds = [finding.kind for finding in result.findings if "at the same points" not in finding.summary]
        assert (result.error, kinds) == ("GradGuardError", ["rank_desync"]), printed
    assert sum("rank_desync" in path.parent.name for path in reports()) == printed.count("error[rank_desync]") == 1
    return results[0].alarms[-1]


def longer_loader(rank):
    class Logging(Model):
        def on_train_epoch_end(self):
            self.log("epochs", 1.0, sync_dist=True)

    return result_of(ddp(Logging(), batches(5 + 2 * rank, seed=rank), max_epochs=2))


def test_one_loader_is_longer():
    finding = the_desync(longer_loader)
    assert (finding.rank, finding.origin) == (1, None)
    assert finding.summary == "rank 1's loader has 7 batches and rank 0's has 5"


def logging_alone(rank):
    def step(model, batch):
        loss = mse(model, batch)
        if model.trainer.is_global_zero and model.index == 3:
            model.log("losses", model.all_gather(loss.detach()).mean())  # origin
        return loss

    return result_of(ddp(Model(step), batches(seed=rank)))


def test_one_rank_enters_a_collective_alone():
    finding = the_desync(logging_alone)
    assert (finding.rank, finding.batch_idx) == (0, 3) and "# origin" in line_of(finding.origin)


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(SLOW)
        return gradient


def slow_backward_while_accumulating(rank, guard):
    def step(model, batch):
        loss = mse(model, batch)
        return _SlowBackward.apply(loss) if guard is None and (rank, model.index) == (1, 2) else loss

    return ddp(Model(step), batches(seed=rank), guard, accumulate_grad_batches=2)


def first_rank_works_while_a_pair_waits(rank, guard):
    """Rank 1 waits for rank 0 in their own group, and rank 2 for both in the default one."""

    class Evaluating(Model):
        def on_fit_start(self):
            self.pair = dist.new_group([0, 1])

        def on_train_epoch_end(self):
            time.sleep(SLOW * (guard is None and rank == 0))
            if rank < 2:
                dist.all_reduce(torch.ones(1), group=self.pair)
            dist.barrier()

    return ddp(Evaluating(), batches(seed=rank), guard)


@pytest.mark.parametrize(
    ("program", "ranks"), [(slow_backward_while_accumulating, 2), (first_rank_works_while_a_pair_waits, 3)]
)
def test_a_slow_rank_is_no_error(program, ranks):
    assert_healthy(program, ranks)


def skipping_on_the_last_of_three(rank):
    def step(model, batch):
        if model.index == 1 or (rank, model.index) == (2, 3):  # the first time, all skip
            return  # origin
        model.zero_grad()
        model.manual_backward(mse(model, batch))
        model.optimizers().step()

    return result_of(ddp(Model(step, manual=True), batches(seed=rank), callbacks=[AtEpochEnd()]))


def test_one_of_three_ranks_skips_a_backward():
    finding = the_desync(skipping_on_the_last_of_three, ranks=3)
    assert (finding.rank, finding.batch_idx) == (2, 3) and "# origin" in line_of(finding.origin)


def apart_between_epochs(rank):
    class Saving(Model):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.trainer.save_checkpoint("last.ckpt")  # origin
            self.all_gather(torch.ones(1))

    result = result_of(ddp(Saving(), batches(seed=rank)))
    assert not [thread.name for thread in threading.enumerate() if "gradguard" in thread.name]
    return result


def test_deadlock_outside_any_step():
    finding = the_desync(apart_between_epochs)
    assert finding.rank == 0 and "# origin" in line_of(finding.origin)
    assert "all_gather" in line_of(finding.related[0])


def ending_early(rank, seconds):
    result = result_of(ddp(Model(), batches(6 - 2 * rank, seed=rank), GradGuard(time_limit=2)))
    time.sleep(seconds * rank)
    return result


@pytest.mark.parametrize("seconds", [0, SLOW])
def test_one_rank_ends_its_fit_early(seconds):
    """It could still join, so the other waits until it has exited."""
    (waiting, ended), printed = launch(ending_early, seconds, timeout=60)
    assert (waiting.error, ended.error) == ("RuntimeError", None), printed
    assert "rank 1 has ended its fit after 4 batches" in waiting.text and "[rank_desync]" in waiting.text
    assert ("rank 0 has waited for" in printed and "rank 1 has ended its fit;" in printed) == bool(seconds)


def long_evaluation(rank):
    class Evaluating(Model):
        def on_train_epoch_end(self):
            time.sleep(SLOW * (rank == 0))
            dist.barrier()

    return result_of(ddp(Evaluating(), batches(seed=rank), GradGuard(time_limit=1)))


def test_after_a_long_wait_each_rank_says_once_where_it_is():
    results, printed = launch(long_evaluation, timeout=60)
    assert [(result.error, result.findings) for result in results] == [(None, [])] * 2
    assert printed.count("rank 0 has been busy for") == printed.count("rank 1 has waited for") == 1
    assert "in `barrier`, at " in printed


def late_at_the_end(rank):
    class Writing(Callback):
        def on_train_end(self, trainer, module):
            time.sleep(2 * rank)

    return result_of(ddp(Model(), batches(seed=rank), callbacks=[Writing()]))


def test_rank_that_outlasts_the_store_prints_nothing():
    results, printed = launch(late_at_the_end, timeout=60)
    assert [result.findings for result in results] == [[], []] and "c10d" not in printed


def only_warned(rank):
    def leave_once_reported():
        while not reports():
            time.sleep(0.05)
        time.sleep(2)
        Path(f"waiting{rank}").touch()
        time.sleep(1)
        os._exit(0)

    threading.Thread(target=leave_once_reported).start()
    ddp(Model(), batches(4 + rank, seed=rank), GradGuard("warn"), max_epochs=2, callbacks=[AtEpochEnd()])


class AtEpochEnd(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.strategy.barrier()


def test_warn_reports_and_leaves_the_job_waiting():
    _, printed = launch(only_warned, may_die=[0, 1], timeout=60)
    assert printed.count("[rank_desync]") == 1 and len(list(Path().glob("waiting?"))) == 2


def stepping_an_optimizer_of_its_own(rank, guard):
    """Only the guard's exchange makes rank 0 wait here."""

    def step(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch))
        for _ in range(1 + ((rank, model.index) == (0, 2))):
            model.optimizers().step()
        dist.barrier()

    return ddp(Model(step, manual=True), batches(seed=rank), guard)


def test_guards_own_exchange_gives_way_and_ends_nothing():
    results, printed = launch(both_ways, stepping_an_optimizer_of_its_own, timeout=60)
    assert all(guarded.error is None and guarded.state == plain.state for plain, guarded in results), printed
    assert "at the same points" in printed and "[rank_desync]" not in printed


def counting_calls(rank):
    calls = Counter()

    def note(frame, event, argument):
        if event == "call" and Path(frame.f_code.co_filename).stem in ("desync", "drift", "deadlock", "board"):
            calls[frame.f_code.co_name] += 1

    def step(model, batch):
        sys.setprofile(note if 5 <= model.index < 15 else None)
        return mse(model, batch)

    ddp(Model(step), batches(16, seed=rank))
    return calls


def test_healthy_step_costs_five_calls_and_no_request_to_the_store():
    calls = dict.fromkeys(("begin_step", "before_backward", "_note_first_node", "after_backward", "end_batch"), 10)
    if DEVICE != "cpu":
        del calls["_note_first_node"]  # it runs on autograd's own thread
    assert launch(counting_calls)[0] == [calls] * 2
