"""What a plain loop does around its step: clipping, evaluating, saving, and updating by hand."""

import math
import textwrap

import pytest
import torch

from tests.frontends.loop.launch import run

routes = pytest.mark.parametrize("announced", [False, True], ids=["gradguard run", "begin_step"])

PROGRAM = """
import os, sys, torch
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, TensorDataset
from kit import DEVICE, adam, loader, network, report, table
from lightning_gradguard import LoopGuard
guard = LoopGuard(**{options}) if "--announced" in sys.argv else None
model, data = network(), loader()
held_x, held_y = torch.randn(24, 4, device=DEVICE), torch.rand(24, 1, device=DEVICE) + 0.5
held_out = DataLoader(TensorDataset(held_x, held_y), batch_size=8)
{before}
for epoch in range({epochs}):
    for x, y in data:
        guard and guard.begin_step(x, y)
{step}
{after}
guard and guard.close()
report(model)
"""
FORWARD = "loss = mse_loss(model(x), y.log())  # origin\n"
STEP = "loss = mse_loss(model(x), y)\noptimizer.zero_grad()\nloss.backward()\noptimizer.step()"


def train(announced, *arguments, before="", step=STEP, after="", epochs=3, has_optimizer=True, **options):
    before = "optimizer = adam(model)\n" * has_optimizer + textwrap.dedent(before)
    step, after = textwrap.indent(textwrap.dedent(step), " " * 8), textwrap.indent(textwrap.dedent(after), " " * 4)
    source = PROGRAM.format(options=options, before=before, step=step, after=after, epochs=epochs)
    if announced is None:
        return run(source, *arguments, guard=None)
    if announced:
        return run(source, "--announced", *arguments, guard=None)
    return run(source, *arguments, guard=[f"--{name}={value}" for name, value in options.items()])


@routes
@pytest.mark.parametrize("sync", ["eager", "deferred"])
def test_clipping_hides_no_spike(sync, announced):
    step = """
        loss = mse_loss(model(x), y) * (1e4 if (epoch, y[0]) == (6, data.dataset[0][1]) else 1)
        optimizer.zero_grad()
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        largest = max(largest, norm.item())
    """
    result = train(
        announced, "--fixed", before="largest = 0", step=step, after="print('norm', largest)", epochs=9, sync=sync
    )
    (spike,) = result.alarms
    assert spike["kind"] == "gradient_spike"
    assert math.isclose(float(spike["evidence"]["norm"].split(",")[0]), float(result.value("norm")), rel_tol=1e-3)


EVALUATIONS = {
    "a sum over a loader": (
        "",
        """
        model.eval()
        total = 0.0
        with torch.no_grad():
            for a, b in held_out:
                total += mse_loss(model(a), b.log()).item()  # origin
        model.train()
        """,
    ),
    "a list of tensors in a function": (
        """
        @torch.inference_mode()
        def evaluate(net):
            net.eval()
            errors = []
            for a, b in held_out:
                errors.append(mse_loss(net(a), b.log()))  # origin
            print(torch.stack(errors).mean())
            net.train()
        """,
        "evaluate(model)",
    ),
    "a comprehension": (
        """
        def evaluate():
            with torch.no_grad():
                return sum([mse_loss(model(a), b.log()).item() for a, b in held_out])  # origin
        """,
        "model.eval()\nscore = evaluate()\nmodel.train()",
    ),
    "a function that has returned by the next step": (
        """
        def evaluate():
            total = 0.0
            with torch.no_grad():
                for a, b in held_out:
                    total += mse_loss(model(a), b.log()).item()  # origin
            print(total)
        """,
        "model.eval()\nevaluate()\nmodel.train()",
    ),
    "no loader": (
        "",
        """
        model.eval()
        with torch.no_grad():
            error = mse_loss(model(held_x), held_y.log())  # origin
        model.train()
        """,
    ),
}


@routes
@pytest.mark.parametrize("shape", EVALUATIONS)
def test_nonfinite_validation(shape, announced):
    before, after = EVALUATIONS[shape]
    before = textwrap.dedent(before)
    plain, healthy = (train(route, "--fixed", before=before, after=after) for route in (None, announced))
    assert plain.weights and (healthy.weights, healthy.alarms) == (plain.weights, []), healthy.output
    broken = train(announced, "--fixed", before=f"held_y[13] = -1\n{before}", after=after)
    assert (broken.blamed, broken.code) == ({("nonfinite_validation", True)}, 0), broken.output
    assert broken.weights == plain.weights
    assert [record["index"] for record in broken.alarms[0]["records"]] == [13] * (shape != "no loader")


@routes
def test_evaluation_is_replayed_in_the_mode_that_it_ran_in(announced):
    before = """
        def evaluate():
            with torch.no_grad():
                return mse_loss(model(held_x), held_y.sub(0 if model.training else 9).log()).item()  # origin
    """
    result = train(announced, "--fixed", before=before, after="model.eval()\nscore = evaluate()\nmodel.train()")
    assert result.blamed == {("nonfinite_validation", True)}, result.output


@routes
def test_pass_that_does_not_run_the_model_is_no_evaluation(announced):
    after = "with torch.no_grad():\n    ratio = model[0].weight.mul(0).sum() / 0"
    assert train(announced, "--fixed", after=after).alarms == []


@routes
@pytest.mark.parametrize("value", ["float('nan')", "-math.inf", "torch.tensor(torch.inf)"])
def test_placeholder_is_no_score(value, announced):
    after = f"model.eval()\nwith torch.no_grad():\n    bound = {value}\n    output = model(held_x)\nmodel.train()"
    result = train(announced, "--fixed", before="import math", after=after)
    assert result.weights and result.alarms == [], result.output


@routes
def test_locals_of_an_evaluation_end_with_its_function(announced):
    before = """
        import weakref
        def evaluate():
            file = open("score.txt", "w")
            with torch.no_grad():
                output = model.eval()(held_x)
                error = mse_loss(output, held_y).item()
            file.write("scored")
            return weakref.ref(output)
    """
    after = "assert evaluate()() is None and open('score.txt').read() == 'scored'\nmodel.train()"
    result = train(announced, "--fixed", before=before, after=after)
    assert (result.code, result.alarms) == (0, []), result.output


@routes
@pytest.mark.parametrize(
    ("log", "write"),
    [("file()", "write('1\\n')"), ("csv.writer(file())", "writerow([1])"), ("Log()", "add()")],
    ids=["a file", "a writer", "an object"],
)
def test_file_that_a_loop_never_closes_is_flushed_on_return(log, write, announced):
    before = f"""
        import csv
        def file():
            return open("log.txt", "w")
        class Log:
            def __init__(self):
                self.file, self.count = file(), 0
            def add(self):
                self.count += self.file.write("1\\n")
        def one_pass():
            log = {log}
            for x, y in data:
                guard and guard.begin_step(x, y)
                {STEP.replace(chr(10), "; ")}
                log.{write}
        for _ in range(3):
            one_pass()
            assert len(open("log.txt").readlines()) == len(data)
    """
    result = train(announced, "--fixed", before=before, epochs=0)
    assert (result.code, result.alarms) == (0, []), result.output


@routes
@pytest.mark.parametrize(
    ("work", "is_told"), [("print(mse_loss(model(held_x), held_y))", True), ("model(held_x)", False)]
)
def test_scoring_in_training_mode_with_no_loader(work, is_told, announced):
    result = train(announced, "--fixed", after=f"with torch.no_grad():\n    {work}  # origin")
    assert result.blamed == ({("train_mode_evaluation", True)} if is_told else set()), result.output


@routes
def test_torchscript_compiles_no_grad_as_ever(announced):
    before = """
        def double(x):
            with torch.no_grad():
                return x * 2
    """
    result = train(
        announced, "--fixed", before=before, after="print('twice', torch.jit.script(double)(torch.ones(())))"
    )
    assert (result.value("twice"), result.alarms) == ("tensor(2.)", [])


@routes
@pytest.mark.parametrize(
    "work",
    [
        "torch.save(copy.deepcopy(model), 'copy.pt'); torch.load('copy.pt', weights_only=False)(held_x)",
        "torch.jit.trace(model.eval(), held_x); torch.jit.script(model)(held_x); model.train()",
        "torch.export.export(model.eval(), (held_x,)); model.train()",
        "model(held_x); guard and guard.close()",
        "model(held_x); adam(network())",
    ],
    ids=["copy", "torchscript", "export", "close", "another model"],
)
def test_pass_without_gradients_may_do_anything(work, announced):
    options = {"before": "import copy", "after": f"with torch.no_grad():\n    {work}", "epochs": 2}
    plain, guarded = train(None, "--fixed", **options), train(announced, "--fixed", **options)
    assert plain.weights and (guarded.weights, guarded.alarms) == (plain.weights, []), guarded.output


@routes
def test_backward_inside_a_pass_leaves_no_mode_on(announced):
    after = """
        model.eval()
        with torch.no_grad():
            for a, b in zip(held_x.split(8), held_y.split(8)):
                with torch.enable_grad():
                    a = a.clone().requires_grad_()
                    mse_loss(model(a), b).backward()
                error = mse_loss(model(a + 0.1 * a.grad.sign()), b).item()
        model.train()
        assert not torch.overrides.has_torch_function([held_x])
    """
    result = train(announced, "--fixed", after=after)
    assert (result.code, result.alarms) == (0, []), result.output


def test_program_that_only_takes_gradients_is_left_alone_and_freed():
    source = """
        import weakref, torch
        from kit import loader, network

        def attack(model):
            for _ in range(20):
                for x, y in loader():
                    x.requires_grad_()
                    (model(x) - y).square().mean().backward()
                    x = x + 0.1 * x.grad.sign()
            return weakref.ref(model)

        print("freed", attack(network().eval())() is None)
    """
    result = run(source, "--fixed")
    assert (result.value("freed"), result.alarms) == ("True", []), result.output


SPOIL = "if epoch == 1:\n    data.dataset.tensors[1][5] = -1\n"
LOG_STEP = f"{FORWARD}optimizer.zero_grad()\nloss.backward()\noptimizer.step()"


@routes
@pytest.mark.parametrize("saved", ["model.state_dict()", "{'net': model.state_dict(), 'epoch': epoch}", "model"])
def test_finding_names_the_last_save(saved, announced):
    after = f"torch.save({saved}, f'at{{epoch}}.pt')\ntorch.save(model[0].bias, 'part.pt')\n{SPOIL}"
    (finding,) = train(announced, "--fixed", step=LOG_STEP, after=after).alarms
    assert finding["evidence"]["checkpoint"].endswith("at1.pt")


@routes
def test_save_that_was_moved_away_is_not_named(announced):
    after = f"torch.save(model.state_dict(), 'new.pt')\nos.replace('new.pt', 'last.pt')\n{SPOIL}"
    (finding,) = train(announced, "--fixed", step=LOG_STEP, after=after).alarms
    assert "checkpoint" not in finding["evidence"]


@routes
def test_poisoned_state_replaces_no_checkpoint(announced):
    after = f"torch.save(model.state_dict(), 'last.pt')\n{SPOIL}"
    result = train(announced, "--fixed", step=LOG_STEP, after=after, action="warn")
    kept, aside = (torch.load(result.folder / name)["0.weight"] for name in ("last.pt", "last.pt.poisoned"))
    assert kept.isfinite().all() and not aside.isfinite().all()


@routes
def test_last_save_before_a_ruin_is_kept(announced):
    before = "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)"
    after = "torch.save(model.state_dict(), 'last.pt')\noptimizer.param_groups[0]['lr'] = 0.01 if epoch < 12 else 1.1"
    result = train(announced, "--fixed", before=before, after=after, epochs=17, has_optimizer=False, action="warn")
    (kept,) = result.folder.glob("good-step=*.pt")
    assert torch.load(kept)["3.weight"].norm() < 10, result.output
    assert result.alarms[0]["evidence"]["checkpoint"].endswith(kept.name)


@routes
@pytest.mark.parametrize("action", ["raise", "skip", "stop"])
def test_deferred_reads(action, announced):
    late = """
        from lightning_gradguard.gate.deferred import Deferral
        launch, Deferral.launch = Deferral.launch, lambda *args: print("late", launch(*args))
    """
    step = f"{FORWARD}optimizer.zero_grad()\nloss.backward()\nclip_grad_norm_(model.parameters(), 1)\noptimizer.step()"
    ending = "import atexit; atexit.register(report, model)\n"
    options = {"before": ending + textwrap.dedent(late), "step": step, "after": SPOIL, "epochs": 4}
    eager, deferred = (
        train(announced, "--fixed", action=action, sync=sync, **options) for sync in ("eager", "deferred")
    )
    assert "late None" in deferred.output and "late None" not in eager.output
    assert deferred.blamed == {("nonfinite_forward", True)}, deferred.output
    assert [(f["global_step"], f["records"]) for f in deferred.alarms] == [(16, eager.alarms[0]["records"])]
    assert deferred.value("finite") == "True" and deferred.code == eager.code
    assert action != "skip" or deferred.weights == eager.weights


BY_HAND = f"""{FORWARD}model.zero_grad()
loss.backward()
{{test}}with torch.no_grad():
    for weight in model.parameters():
        weight -= 0.01 * weight.grad
"""


@routes
def test_update_by_hand(announced):
    options = {"step": BY_HAND.format(test=""), "has_optimizer": False, "epochs": 14}
    plain, healthy = train(None, "--fixed", **options), train(announced, "--fixed", **options)
    assert (healthy.weights, healthy.alarms) == (plain.weights, []) and "gradguard: no" not in healthy.output
    broken = train(announced, **options)
    assert (broken.blamed, broken.code) == ({("nonfinite_forward", True)}, 1), broken.output
    assert broken.alarms[0]["records"][0]["index"] == 45 and "poisoned" in broken.alarms[0]["weights"]


@routes
def test_update_by_hand_that_leaves_out_bad_gradients(announced):
    options = {"step": BY_HAND.format(test="if not loss.isfinite():\n    continue\n"), "has_optimizer": False}
    plain, guarded = train(None, **options), train(announced, **options)
    assert plain.weights and (guarded.weights, guarded.alarms) == (plain.weights, []), guarded.output


@routes
def test_bare_tensors_updated_by_hand(announced):
    step = "loss = mse_loss(x @ w, y.log())  # origin\nloss.backward()\nw.data -= 0.01 * w.grad\nw.grad = None"
    before = "w = torch.randn(4, 1, device=DEVICE, requires_grad=True)"
    result = train(announced, before=before, step=step, has_optimizer=False)
    assert (result.blamed, result.alarms[0]["parameters"]) == ({("nonfinite_forward", True)}, ["w"]), result.output


@routes
def test_graphs_field_has_its_public_name(announced):
    pytest.importorskip("torch_geometric.data")
    before = """
        from torch_geometric.data import Data
        graph = Data(x=torch.ones(8, 4)).to(DEVICE)
        graph.x[3, 1] = torch.nan
    """
    result = train(announced, "--fixed", before=before, step=STEP.replace("model(x)", "model(graph.x)"))
    assert "`graph.x`" in result.alarms[0]["summary"], result.output


@routes
def test_model_is_not_named_after_its_average(announced):
    before = """
        import copy, types
        average = torch.nn.ModuleDict({"source": model, "copy": copy.deepcopy(model)})
        own = types.SimpleNamespace(average=average, model=model)
    """
    result = train(announced, before=before, step=LOG_STEP.replace("model(x)", "own.model(x)"))
    assert result.alarms[0]["parameters"][0] == "own.model.0.weight"


NOTEBOOK = """
import sys, torch
from kit import adam, loader, network
from lightning_gradguard import LoopGuard
FIRST = '''
guard, model = LoopGuard(), network()
optimizer = adam(model)
for x, y in loader():
    guard.begin_step(x, y)
    (model(x) - y.log()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
guard.close()
'''
OTHER = '''
other = network()
its_optimizer = adam(other)
for x, y in loader(nan=True):
    other(x).mean().backward()
    its_optimizer.step()
print("other", "finished")
'''
if "ipython" in sys.argv:
    from IPython.core.interactiveshell import InteractiveShell
    shell = InteractiveShell.instance(user_ns=dict(globals()))
    cell = lambda source: shell.run_cell(source, store_history=True).error_in_exec
else:
    def cell(source):
        try:
            exec(source, globals())
        except RuntimeError as error:
            return error
errors = [type(cell(source)).__name__ for source in (FIRST, OTHER, FIRST)]
print("errors", *errors)
"""


@pytest.mark.parametrize("shell", ["ipython", "exec"])
def test_guard_left_open_by_an_error_stops_no_other_loop(shell):
    result = run(NOTEBOOK, shell, guard=None)
    assert result.value("errors") == "GradGuardError NoneType GradGuardError", result.output


LIBRARY = """
import torch

def fit(model, data):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in data:
        loss = (model(x) - y.log()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_loop_in_an_installed_package(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages/fit_kit").mkdir(parents=True)
    (package / "__init__.py").write_text("from fit_kit.training import fit")
    (package / "training.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.syspath_prepend(tmp_path)  # the launcher takes the first place
    source = "import fit_kit, kit\nfit_kit.fit(kit.network(), kit.loader())"
    (unfollowed,) = run(source).alarms
    assert unfollowed["origin"] is None and "`gradguard run --source fit_kit program.py`" in unfollowed["help"]
    (followed,) = run(source, guard=["--source", "fit-kit"]).alarms
    assert (followed["origin"]["line"], followed["records"][0]["index"]) == (7, 45)
    (package / "stepping.py").write_text("def update(loss, optimizer):\n    loss.backward()\n    optimizer.step()")
    own_loop = "import kit, fit_kit.stepping as s\nm = kit.network()\no = kit.adam(m)\n"
    (finding,) = run(own_loop + "[s.update((m(x) * y.log()).sum(), o) for x, y in kit.loader()]").alarms
    assert "--source" not in finding["help"]
    misspelt = run(source, guard=["--source", "fitkit"])
    assert misspelt.code == 2 and "none is called fitkit" in misspelt.output
