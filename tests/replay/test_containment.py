"""A replay leaves nothing behind: no file, message, process or thread, and none of the program's items used up."""

import contextlib
import csv
import gzip
import logging
import multiprocessing
import os
import queue
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_gradguard import GradGuard, GradGuardError
from tests.harness import Model, Runs, assert_untouched, batches, fit, is_finite, mse, state_of, twice


def failing(act, **parts):
    """A step with no slope in batch 3. It begins with ``act(model, runs)``, given how often any step has begun."""
    runs = Runs()

    def step(model, batch):
        act(model, runs.note())
        return (model.net(batch[0]) * (model.index != 3)).square().sqrt().sum()  # origin

    return Model(step, runs=runs, **parts)


def contents():
    return {str(path): path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def append(name, text, mode="a"):
    with open(name, mode) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def in_new_folder(model, runs):
    os.makedirs(f"out/{runs}/inner", exist_ok=True)
    Path(f"out/{runs}/inner/mark").touch()


WRITES = {
    "torch.save": lambda model, runs: torch.save([runs, model.net.state_dict()], "out/last.pt"),
    "torch.save to a Path": lambda model, runs: torch.save(runs, Path("out/é.pt")),
    "jit": lambda model, runs: model.scripted[0].save(f"out/{runs}.pt"),
    "safetensors": lambda model, runs: safetensors.torch.save_file({"runs": torch.tensor(runs)}, "out/last"),
    "append": lambda model, runs: append("out/log", f"{runs}\n"),
    "overwrite": lambda model, runs: append("out/log", b"%d" % runs, "wb"),
    "exclusive": lambda model, runs: append(f"out/{model.index}", "once", "x"),
    "pathlib": lambda model, runs: Path("out/log").write_text(str(runs)),
    "numpy": lambda model, runs: (np.save("out/a", np.full(3, runs)), np.savez("out/b", np.full(9999, runs))),
    "copy": lambda model, runs: shutil.copy(__file__, f"out/{runs}"),
    "folders": in_new_folder,
    "open text": lambda model, runs: print(runs, file=model.held["text"]),
    "csv": lambda model, runs: model.held["table"].writerow([runs]),
    "gzip": lambda model, runs: (model.held["packed"].write(b"%d" % runs), model.held["packed"].flush()),
    "descriptor": lambda model, runs: os.write(model.held["raw"].fileno(), b"%d" % runs),
    "logging": lambda model, runs: logging.getLogger("contained").error("%s", runs),
}


def files_after(act, guard, **options):
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    handler = logging.FileHandler("out/logged")
    logging.getLogger("contained").addHandler(handler)
    with (
        open("out/text", "w") as text,
        open("out/table", "w") as table,
        open("out/raw", "wb", buffering=0) as raw,
        gzip.GzipFile("out/packed", "w", mtime=0) as packed,
    ):
        torch.manual_seed(0)
        model = failing(act, held={"text": text, "table": csv.writer(table), "raw": raw, "packed": packed})
        model.scripted = [torch.jit.script(nn.Tanh())]
        outcome = fit(model, guard=guard, **options)
    logging.getLogger("contained").removeHandler(handler)
    handler.close()
    return outcome, contents()


@pytest.mark.parametrize("name", WRITES)
def test_writes_go_nowhere_and_the_line_is_found(name):
    plain, expected = files_after(WRITES[name], False, limit_train_batches=4)
    guarded, files = files_after(WRITES[name], GradGuard())
    assert plain.error is None and guarded.located("nonfinite_backward") and guarded.model.runs.count > 4
    assert files == expected


def test_another_threads_writes_go_through_meanwhile():
    def write():
        while requests.get() is not None:
            print("heard", file=file)
            done.put(Path("other").write_text("heard"))

    def act(model, runs):
        if runs == 5:
            print("muted", file=file)
            requests.put(True)
            done.get()

    requests, done = queue.SimpleQueue(), queue.SimpleQueue()
    with open("log", "w") as file:
        (thread := threading.Thread(target=write)).start()
        fit(failing(act)).located("nonfinite_backward")
        requests.put(None)
        thread.join()
    assert Path("log").read_text() == "heard\n" and Path("other").read_text() == "heard"


def swallowing(model, runs):
    try:
        os.remove(f"out/{runs}")
    except BaseException:
        return


def temporary(model, runs):
    with tempfile.TemporaryDirectory(dir="out"):
        pass


def pooled(model, runs):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(os.remove, f"out/{runs}")


def forked(model, runs):
    (process := multiprocessing.get_context("fork").Process(target=os.remove, args=(f"out/{runs}",))).start()
    process.join()


def threaded(model, runs):
    (thread := threading.Thread(target=os.remove, args=(f"out/{runs}",))).start()
    thread.join()


EXITS = {
    "rename": (lambda model, runs: os.replace(f"out/{runs}", "out/last"), "renames"),
    "remove": (lambda model, runs: Path(f"out/{runs}").unlink(), "removes"),
    "swallowed": (swallowing, "removes"),
    "temporary": (temporary, "removes"),
    "update": (lambda model, runs: append(f"out/{runs}", "new", "r+"), "changes a file"),
    "subprocess": (lambda model, runs: subprocess.run(["rm", f"out/{runs}"]), "starts a process"),
    "shell": (lambda model, runs: os.system(f"rm out/{runs}"), "starts a process"),
    "fork": (forked, "starts a process"),
    "pool": (pooled, "another thread"),
    "thread": (threaded, "another thread"),
}


@pytest.mark.parametrize("name", EXITS)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_cannot_go_nowhere_ends_the_replay(name):
    act, reason = EXITS[name]
    os.mkdir("out")
    for number in range(1, 9):
        Path(f"out/{number}").write_text("old")
    outcome = fit(failing(act))
    assert reason in outcome.only("nonfinite_backward").notes[0] and outcome.model.runs.count == 5
    assert contents()["out/5"] == b"old" and isinstance(outcome.error, GradGuardError) and is_finite(outcome.model)


def test_nothing_is_sent_on_a_socket_that_is_open():
    near, far = socket.socketpair()
    with near, far:
        finding = fit(failing(lambda model, runs: near.sendall(b"%d" % runs))).only("nonfinite_backward")
        assert "socket" in finding.notes[0] and far.recv(99) == b"1234"


def test_a_database_that_is_open_is_read_and_not_written():
    def log(model, runs):
        database.execute("insert into steps values (?)", (runs,))
        database.commit()

    with contextlib.closing(sqlite3.connect("log.db")) as database:
        database.execute("create table steps (number)")
        assert "a database" in fit(failing(log)).only("nonfinite_backward").notes[0]
        fit(failing(lambda model, runs: database.execute("select * from steps"))).located("nonfinite_backward")
        log(None, 9)
        assert database.execute("select * from steps").fetchall() == [(1,), (2,), (3,), (4,), (9,)]


def test_a_loggers_queue_gets_nothing_and_a_feed_loses_nothing():
    events, feed = queue.Queue(), queue.Queue()
    fit(failing(lambda model, runs: events.put(runs))).located("nonfinite_backward")
    assert list(events.queue) == [1, 2, 3, 4]
    feed.queue.extend(range(9))
    finding = fit(failing(lambda model, runs: feed.get()), guard=GradGuard("skip")).only("nonfinite_backward")
    assert "another thread" in finding.notes[0] and list(feed.queue) == [6, 7, 8]


def test_no_other_thread_is_woken():
    """A saver that woke during a replay would write the replay's weights."""
    due, permits = threading.Event(), threading.Semaphore(0)
    for wake in (lambda model, runs: runs > 4 and due.set(), lambda model, runs: runs > 4 and permits.release()):
        assert "another thread" in fit(failing(wake)).only("nonfinite_backward").notes[0]
    assert not due.is_set() and not permits.acquire(blocking=False)


def test_mapped_file_is_not_written():
    table = np.memmap("table", mode="w+", shape=(9,))
    fit(failing(lambda model, runs: table.__setitem__(runs, 1))).only("nonfinite_backward")
    assert table.tolist() == [0, 1, 1, 1, 1, 0, 0, 0, 0] and table.flags.writeable


def test_module_that_a_replay_imports_is_imported_whole(monkeypatch):
    Path("late.py").write_text("import os\nopen('a', 'w').close()\nos.rename('a', 'b')\n")
    monkeypatch.syspath_prepend(".")
    fit(failing(lambda model, runs: runs == 5 and __import__("late"))).located("nonfinite_backward")
    assert Path("b").exists()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_loading_records_again_writes_nothing(workers):
    class Logging(list):
        def __getitem__(self, index):
            append("loaded", ".")
            return super().__getitem__(index)

    rows = Logging(zip(*batches(1, spoil=0)[0], strict=True))
    data = DataLoader(rows, 8, collate_fn=lambda items: default_collate(items[::-1]), num_workers=workers)
    assert fit(Model(), data).only("nonfinite_input").records[0]["index"] == 2
    assert Path("loaded").read_text() == "." * 8


def warned(model, batch):
    """The loss of batch 3 is infinite and its gradients are not, so the run goes on."""
    return mse(model, batch) * model.draw(model) + torch.tensor(float(model.index != 3)).log()  # origin


class Fp8(nn.Identity):
    __module__ = "transformer_engine.pytorch"


def partitioned():
    layer = nn.Linear(4, 1)
    layer.weight.ds_tensor = torch.zeros(2)  # as DeepSpeed's stage 3 marks its parameters
    return layer


IRREVERSIBLE = {
    "items of `stream`": lambda: {"stream": iter(range(1, 99)), "draw": lambda model: next(model.stream)},
    "items of `held[0]`": lambda: {"held": (map(float, range(1, 99)),), "draw": lambda model: next(model.held[0])},
    "a copy of `table`": lambda: {"table": [1] * 5_000_000, "draw": lambda model: model.table.pop()},
    "fp8 scales": lambda: {"layer": Fp8(), "draw": lambda model: 1},
    "stage 3": lambda: {"net": partitioned(), "draw": lambda model: 1},
}


@pytest.mark.parametrize("reason", IRREVERSIBLE)
def test_no_replay_where_the_run_goes_on_and_state_cannot_be_put_back(reason):
    plain, guarded = twice(lambda: Model(warned, **IRREVERSIBLE[reason]()))
    assert reason in guarded.only("nonfinite_forward", "warning").notes[0] and state_of(guarded) == state_of(plain)


def test_such_state_costs_no_line_where_the_run_ends():
    fit(failing(lambda model, runs: next(model.stream), stream=iter(range(99)))).located("nonfinite_backward")


def test_a_fault_that_returns_is_then_named_from_a_live_step():
    def step(model, batch):
        return (model.net(batch[0]) * (next(model.stream) % 4 != 3)).square().sqrt().sum()  # origin

    outcome = fit(Model(step, stream=iter(range(99))), batches(9), GradGuard("skip"))
    assert [finding.certainty for finding in outcome.alarms] == ["unlocated", "observed"]
    assert next(outcome.model.stream) == 9


def test_large_array_is_not_written_where_the_run_goes_on():
    def draw(model):
        model.memory[0] += 1
        return 1

    outcome = fit(Model(warned, memory=np.zeros(5_000_000), draw=draw))
    assert outcome.only("nonfinite_forward") and outcome.model.memory[0] == 6


def test_healthy_run_with_such_state_is_untouched():
    assert_untouched(lambda: Model(lambda m, b: mse(m, b) / next(m.stream), stream=iter(range(1, 99))))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_schedulers_signal_ends_the_diagnosis(number):
    model, handled = failing(lambda model, runs: runs == 5 and signal.raise_signal(number)), []
    previous = signal.signal(number, lambda *_: handled.append(model.runs.count))
    try:
        outcome = fit(model)
    finally:
        signal.signal(number, previous)
    assert handled == [5] and "signal" in outcome.only("nonfinite_backward").notes[0] and is_finite(model)


CLOSES_ITS_LOG_AT_EXIT = """
import sys, types

class Log:
    def __del__(self, open=open):
        with open("log", "wb") as file:
            file.write(b"closed")

# At exit Python empties the modules that are still held, the latest first. So this one outlives the guard's.
sys.modules["early"] = types.ModuleType("early")
sys.modules["early"].log = Log()

import torch
from lightning_gradguard import LoopGuard

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
with LoopGuard(action="skip") as guard:
    for batch in torch.ones(1, 1):
        guard.begin_step(batch)
        model(batch).mul(0).sqrt().sum().backward()
        optimizer.step()
sys.held = list(sys.modules.values())
"""


@pytest.mark.host_only
def test_files_can_be_opened_while_python_exits_after_a_replay():
    Path("program.py").write_text(CLOSES_ITS_LOG_AT_EXIT)
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True, check=True)
    assert "nonfinite_backward" in done.stdout + done.stderr and "Exception ignored" not in done.stderr, done.stderr
    assert Path("log").read_bytes() == b"closed"
