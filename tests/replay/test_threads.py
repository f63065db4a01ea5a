"""A replay belongs to its thread: other threads, other fits and signal handlers do not notice it."""

import collections
import queue
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_gradguard import GradGuard
from tests.harness import Model, batches, fit, is_finite, loader, mse


def during_replays(act, name="ran"):
    """A step with no slope in batch 3, which calls ``act(model)`` whenever it is run again."""

    def step(model, batch):
        mark = Path(f"{name}{model.index}")
        if mark.exists():
            act(model)
        mark.touch()
        return (model.net(batch[0]) * (model.index != 3)).square().sqrt().sum()  # origin

    return Model(step)


def in_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)), daemon=True)
    thread.start()
    thread.join(30)
    assert results, "the thread failed, or never ended"
    return results[0]


def process_state():
    shared = sys.stdout, vars(nn.Parameter)["__new__"], torch.ctc_loss, torch.from_numpy, time.sleep
    return *shared, torch.autograd._engine_run_backward, vars(threading.Condition)["wait"], list(warnings.filters)


def test_other_thread_sees_its_own_dtype_output_warnings_and_compiled_code(capsys):
    runs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))

    def look():
        print("heard")
        with pytest.raises(UserWarning):
            warnings.warn("heard", stacklevel=1)
        before, weight = len(runs), nn.Parameter(torch.tensor([0.5]))
        compiled(torch.ones(1))
        weight.sum().backward()
        return weight.dtype, weight.grad.item(), len(runs) - before

    def act(model):
        print("muted")
        requests.put(True)
        done.get()

    def serve():
        while requests.get():
            with open("seen", "a") as file:
                print(look(), file=file)
            done.put(True)

    requests, done = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=serve, daemon=True).start()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "heard")
        finding = fit(during_replays(act)).located("nonfinite_backward")
    requests.put(False)
    seen = Path("seen").read_text().splitlines()
    assert "fp64" in finding.evidence["triage"] and set(seen) == {"(torch.float32, 1.0, 1)"}
    assert capsys.readouterr().out == "heard\n" * len(seen)


def test_overlapping_fits_leave_the_process_as_it_was():
    def act(model):
        time.sleep(0.05)

    fit(Model())
    before, outcomes = process_state(), queue.SimpleQueue()
    threads = [
        threading.Thread(target=lambda n=name: outcomes.put(fit(during_replays(act, n), guard=GradGuard("skip"))))
        for name in "abc"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    for outcome in [outcomes.get_nowait() for _ in threads]:
        (finding,) = outcome.alarms
        assert is_finite(outcome.model) and (finding.origin or "undo the work of the thread" in finding.notes[0])
    assert process_state()[:-1] == before[:-1]


def test_diagnosis_leaves_no_thread_patch_or_handler():
    fit(Model())
    before = process_state(), threading.enumerate(), [signal.getsignal(number) for number in signal.valid_signals()]
    fit(during_replays(lambda model: None)).located("nonfinite_backward")
    assert (process_state(), threading.enumerate(), [signal.getsignal(n) for n in signal.valid_signals()]) == before


def busy(model):
    while True:
        sum(range(10))


@pytest.mark.parametrize("block", [busy, lambda m: time.sleep(1000), lambda m: threading.Event().wait()])
def test_time_limit_holds_off_the_main_thread(block):
    outcome = in_thread(fit, during_replays(block), None, GradGuard("skip", time_limit=0.3))
    assert outcome.error is None and "time limit" in outcome.alarms[-1].notes[0] and is_finite(outcome.model)


def test_lock_that_the_live_step_holds_does_not_hang_a_thread():
    def step(model, batch):
        with model.lock:
            model.zero_grad()
            model.manual_backward(mse(model, batch))
            model.optimizers().step()

    outcome = in_thread(fit, Model(step, manual=True, lock=threading.Lock()), batches(spoil=3), GradGuard("skip"))
    assert outcome.error is None and "the lock `lock` is held" in outcome.alarms[-1].notes[0]


def test_signal_handler_waits_for_the_real_trainer_and_clean_buffers():
    def preempt(*_):
        model.trainer.save_checkpoint("preempted.ckpt")
        model.trainer.should_stop = True

    model = during_replays(lambda model: signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, preempt)
    try:
        outcome = fit(model, guard=GradGuard("skip"))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert "signal" in outcome.only("nonfinite_backward").notes[0] and outcome.trainer.global_step == 4
    assert torch.load("preempted.ckpt")["state_dict"]["net.weight"].cpu().equal(model.net.weight.cpu())


@pytest.mark.parametrize("in_replay", [True, False])
def test_exception_of_a_signal_handler_stays_the_programs(in_replay, monkeypatch):
    def give_up(*_):
        raise TimeoutError("out of time")

    if not in_replay:
        monkeypatch.setattr("lightning_gradguard.session.as_scalar", lambda loss: signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, give_up)
    try:
        outcome = fit(during_replays(lambda model: signal.raise_signal(signal.SIGUSR1)), guard=GradGuard("skip"))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert isinstance(outcome.error, TimeoutError) and is_finite(outcome.model)
    assert "internal_error" not in [finding.kind for finding in outcome.alarms]


class Memory:
    def __init__(self):
        self.items, self.count = collections.deque(), 0

    def add(self):
        self.items.append(self.count)
        self.count += 1


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_other_threads_writes_are_kept(action):
    done, model = threading.Event(), during_replays(lambda model: time.sleep(0.02))
    model.memory, model.log_lines, made = Memory(), [], []

    def act(actor):
        count = 0
        while not done.wait(0.001):
            actor.memory.add()
            actor.log_lines.append(count)
            count += 1
        made.append(count)

    actor = threading.Thread(target=act, args=(model,))
    actor.start()
    try:
        (finding,) = fit(model, guard=GradGuard(action)).alarms
    finally:
        done.set()
        actor.join()
    assert len(model.memory.items) == model.memory.count == len(model.log_lines) == made[0]
    assert finding.origin if action == "raise" else f"the thread `{actor.name}`" in finding.notes[0]


def test_thread_that_waits_for_the_loop_costs_no_line():
    def prefetch():
        for batch in batches():
            ready.put(batch)

    class Prefetched(torch.utils.data.IterableDataset):
        def __iter__(self):
            threading.Thread(target=prefetch, daemon=True).start()
            return (ready.get() for _ in range(6))

    ready = queue.Queue(1)
    fit(during_replays(lambda model: None), loader(Prefetched()), GradGuard("skip")).located("nonfinite_backward")
