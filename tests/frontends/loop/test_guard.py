"""`LoopGuard`, in this process where that will do."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_gradguard import GradGuardError, LoopGuard
from tests.frontends.loop.launch import run
from tests.harness import DEVICE


def parts(*, nan=False, batch_norm=False):
    torch.manual_seed(0)
    x, y = torch.randn(64, 4), torch.rand(64, 1) + 0.5
    x[45, 2] = float("nan") if nan else 0
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if batch_norm else nn.Dropout(0.1), nn.Linear(8, 1))
    return model.to(DEVICE), torch.optim.Adam(model.parameters(), lr=0.01), TensorDataset(x, y)


def train(guard, model, optimizer, loader, scheduler=None):
    for x, y in loader:
        x, y = x.to(DEVICE), y.to(DEVICE)
        if guard is not None:
            guard.begin_step(x, y)
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def whole_epoch(guard, model, optimizer, loader):
    guard.begin_step()
    train(None, model, optimizer, loader)


def same(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def line_of(finding):
    return finding.origin.source[finding.origin.line - finding.origin.source_start]


def test_healthy_run_is_identical_never_replayed_and_leaves_nothing():
    def hooked():
        names = torch.autograd._engine_run_backward, torch.optim.Optimizer.__init__, torch.amp.GradScaler.scale
        return *names, DataLoader.__iter__, nn.Module.train, sys.gettrace(), globals().get("next")

    plain, optimizer, data = parts()
    train(None, plain, optimizer, DataLoader(data, 8, shuffle=True))
    state, before, calls = torch.get_rng_state(), hooked(), []
    model, optimizer, data = parts()
    model.register_forward_hook(lambda *_: calls.append(1))
    with LoopGuard() as guard:
        train(guard, model, optimizer, DataLoader(data, 8, shuffle=True))
        assert b"gradguard" not in pickle.dumps(optimizer)
    assert same(model, plain) and torch.equal(state, torch.get_rng_state()) and len(calls) == 8
    assert guard.findings == [] and hooked() == before and "step" not in vars(optimizer)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"collate_fn": lambda b: torch.utils.data.default_collate(b[::-1])}]
)
@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_bad_record_is_named(options):
    model, optimizer, data = parts(nan=True)
    with pytest.raises(GradGuardError) as raised, LoopGuard() as guard:
        train(guard, model, optimizer, DataLoader(Subset(data, range(8, 64)), 8, shuffle=True, **options))
    (record,) = raised.value.finding.records
    assert (record["dataset"], record["index"]) == ("loader.dataset.dataset", 45)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_skip_equals_a_run_without_the_batch():
    def fit(guard, rows):
        model, optimizer, data = parts(nan=True, batch_norm=True)
        train(
            guard,
            model,
            optimizer,
            DataLoader(Subset(data, rows), 8),
            torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        )
        return model

    with LoopGuard("skip", hold_scheduler=True) as guard:
        model = fit(guard, range(64))
        assert guard.metrics()["gradguard/skipped_steps"] == 1
    assert same(model, fit(None, [*range(40), *range(48, 64)]))
    assert [(f.kind, f.epoch, f.batch_idx, f.global_step) for f in guard.findings] == [("nonfinite_input", 0, 5, 5)]


def test_stop_applies_no_later_update():
    model, optimizer, data = parts(nan=True, batch_norm=False)
    with LoopGuard("stop") as guard:
        train(guard, model, optimizer, DataLoader(data, 8))
    expected, optimizer, data = parts()
    train(None, expected, optimizer, DataLoader(Subset(data, range(40)), 8))
    assert guard.should_stop and same(model, expected)


def test_warn_only_reports():
    model, optimizer, data = parts(nan=True)
    with LoopGuard("warn") as guard:
        train(guard, model, optimizer, DataLoader(data, 8))
    assert [finding.kind for finding in guard.findings] == ["nonfinite_input"] and model[0].weight.isnan().any()


def test_replay_serves_next_and_stops_before_the_tail():
    model, optimizer, data = parts()
    batches, log, rows = iter(DataLoader(data, 8)), io.StringIO(), []
    with LoopGuard("skip") as guard:
        for step in range(8):
            guard.begin_step()
            x, y = (part.to(DEVICE) for part in next(batches))
            log.write(f"{step}\n")
            loss = (model(x) - y).square().mean() / abs(step - 3)  # origin
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rows.append(step)
    assert "# origin" in line_of(guard.findings[0]) and rows == list(map(int, log.getvalue().split())) == [*range(8)]


def test_error_in_backward_gets_a_note():
    model, _, data = parts()
    guard = LoopGuard()
    with pytest.raises(RuntimeError, match="modified by an inplace") as raised:
        for x, _ in DataLoader(data, 8):
            guard.begin_step(x)
            gate = model(x.to(DEVICE)).sigmoid()
            gate += 1  # origin
            gate.sum().backward()
    guard.close()
    assert "gate += 1" in raised.value.__notes__[0] and guard.findings[0].kind == "inplace_conflict"


def test_silent_cut_is_found_on_live_steps_and_observers_end_with_the_step():
    encoder, head, modes = nn.Linear(4, 4), nn.Linear(4, 1), set()
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    with LoopGuard(replay=False) as guard:
        for _ in range(12):
            for x in torch.randn(1, 8, 4):
                guard.begin_step(x)
                optimizer.zero_grad()
                head(torch.from_numpy(encoder(x).detach().numpy())).square().mean().backward()  # origin
                optimizer.step()
            modes.add(torch._C._len_torch_function_stack())
    (finding,) = guard.findings
    assert finding.kind == "graph_cut" and "# origin" in line_of(finding) and modes == {0}
    assert set(finding.parameters) == {"encoder.weight", "encoder.bias"}


@pytest.mark.parametrize("shape", ["no source", "epoch", "no step"])
def test_updates_are_checked_where_there_is_no_step_to_replay(shape):
    model, optimizer, data = parts(nan=True)
    loader = DataLoader(data, 8)
    with pytest.raises(GradGuardError) as raised, LoopGuard() as guard:
        if shape == "no source":
            text = "for x, y in loader:\n guard.begin_step(x)\n model(x.to(device)).sum().backward()\n optimizer.step()"
            exec(text, {"device": DEVICE, "loader": loader, "guard": guard, "model": model, "optimizer": optimizer})
        if shape == "epoch":
            whole_epoch(guard, model, optimizer, loader)
        train(None, model, optimizer, loader)
    reason = {"no source": "source could not be read", "epoch": "updates of several", "no step": "no loop"}[shape]
    assert raised.value.finding.certainty == "unlocated" and reason in str(raised.value.finding)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_given_parts_name_the_findings():
    model, optimizer, data = parts(nan=True)
    with pytest.raises(GradGuardError) as raised, LoopGuard(models={"net": model}, optimizers=optimizer) as guard:
        train(guard, model, optimizer, DataLoader(data, 8))
    assert "net.0.weight" in raised.value.finding.parameters


def test_an_earlier_fold_is_freed():
    with LoopGuard() as guard:
        model, optimizer, data = parts()
        train(guard, model, optimizer, DataLoader(data, 8))
        first = weakref.ref(model[0].weight)
        model, optimizer, data = parts()
        train(guard, model, optimizer, DataLoader(data, 8))
        gc.collect()
        assert first() is None and copy.deepcopy(guard).findings == []


def test_own_failure_costs_one_warning_and_no_protection(monkeypatch):
    monkeypatch.setattr("lightning_gradguard.frontends.loop.call.Call.read_frame", lambda *_: 1 / 0)
    model, optimizer, data = parts(nan=True)
    with pytest.raises(GradGuardError), LoopGuard() as guard:
        train(guard, model, optimizer, DataLoader(data, 8))
    assert [finding.kind for finding in guard.findings] == ["internal_error", "nonfinite_forward"]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_says_when_nothing_was_checked(capsys):
    LoopGuard().close()
    assert "no update was checked" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"action": "skipp"}, ValueError, "Did you mean 'skip'"),
        ({"report_dri": "x"}, TypeError, "Did you mean 'report_dir'"),
        ({"models": "net"}, TypeError, "models takes one Module or several, not str"),
        ({"save_repro": True}, ValueError, "needs a LightningModule"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        LoopGuard(**options)


LABELS = """
import torch
from kit import DEVICE, adam, network
from lightning_gradguard import LoopGuard

model, guard = network(3), LoopGuard()
optimizer = adam(model)
for x, y in zip(torch.randn(4, 8, 4, device=DEVICE), torch.arange(32, device=DEVICE).view(4, 8) // 9):
    guard.begin_step(x, y)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("guard", [None, ()], ids=["python", "gradguard run"])
def test_error_in_forward_is_explained_at_exit(guard):
    result = run(LABELS, guard=guard)
    assert result.code == 1 and result.blamed == {("invalid_input", None)}
    assert result.output.count("error[invalid_input]") == 1, result.output


@pytest.mark.cpu(reason="on a GPU its first cell leaves the device dead")
def test_notebook():
    pytest.importorskip("IPython")
    fault = LABELS.replace("// 9", "// 11").replace("y).backward()", "y).div(y.min() - 1).backward()")
    result = run(
        f"""
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        shell = InteractiveShell.instance(config=Config(HistoryManager={{"enabled": False}}), ipython_dir=".")
        shell.run_cell({LABELS!r}, store_history=True)
        shell.run_cell({fault!r}, store_history=True)
        """,
        guard=None,
    )
    first, second = sorted(result.alarms, key=lambda finding: finding["kind"])
    assert first["kind"] == "invalid_input" and result.output.count("error[invalid_input]") == 1
    assert (second["origin"]["cell"], second["origin"]["op"]) == ("In[2]", "div")


def test_silent_cut_is_found_in_a_process_that_a_launcher_started(tmp_path):
    (tmp_path / "worker.py").write_text(
        "import torch, lightning_gradguard\n"
        "def work():\n"
        "    encoder, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)\n"
        "    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)\n"
        "    with lightning_gradguard.LoopGuard(replay=False) as guard:\n"
        "        for x in torch.randn(12, 8, 4):\n"
        "            guard.begin_step(x)\n"
        "            optimizer.zero_grad()\n"
        "            head(encoder(x).detach()).square().mean().backward()\n"
        "            optimizer.step()\n"
        "    print([(finding.kind, finding.origin.line) for finding in guard.findings])\n"
    )
    command = [sys.executable, "-c", "import worker; worker.work()"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[('graph_cut', 9)]\n"


@pytest.mark.parametrize(
    "before",
    [
        "ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), None)",
        "(thread := threading.Thread(target=time_out)).start(), thread.join(); "
        "sys.settrace(nothing), (lambda: 0)(), sys.settrace(None)",
    ],
    ids=["by a library", "by a replay that timed out"],
)
def test_exception_taken_back_from_a_thread_hangs_no_traced_step(before):
    source = f"""
    import contextlib, ctypes, sys, threading, time, torch
    from lightning_gradguard import LoopGuard
    from lightning_gradguard.replay.deadline import Deadline, Expired

    def nothing(*_):
        pass

    def time_out():
        with contextlib.suppress(Expired):
            Deadline(0.01).run(lambda: time.sleep(5))

    {before}
    encoder, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    with LoopGuard() as guard:
        for x in torch.randn(12, 8, 4):
            guard.begin_step(x)
            optimizer.zero_grad()
            head(encoder(x).detach()).square().mean().backward()  # origin
            optimizer.step()
    """
    result = run(source, guard=None)
    assert (result.code, result.blamed) == (0, {("graph_cut", True)}), result.output
