"""`gradguard run`: what the script sees, which files are marked, and what each action does to a marked loop."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_gradguard import cli
from tests.frontends.loop.launch import run

SETUP = """
import torch
from kit import FIXED, adam, loader, network, report
model, calls = network(), []
model.register_forward_hook(lambda *_: print("called"))
optimizer, data = adam(model), loader(nan=True)
def step(x, y):
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
"""
EPOCHS = f"""{SETUP}
for epoch in range(3):
    for index, (x, y) in enumerate(data):
        step(x, y)
    print("last", epoch, index)
report(model)
"""


def test_script_sees_what_python_would_show_it():
    Path("tools").mkdir()
    Path("tools/helper.py").write_text("def fail():\n    for _ in range(1):\n        fail.missing()\n")
    Path("tools/train.py").write_text(
        "import sys, helper, __main__\n"
        "print(sys.argv, sys.path[0], __name__, __file__, __spec__, __package__, vars(__main__) is globals())\n"
        "print([name for name in ('torch', 'lightning') if name in sys.modules])\n"
        "helper.fail()\n"
    )
    arguments = ["tools/train.py", "--action", "-m", "--", "-h"]
    guarded = subprocess.run([sys.executable, "-m", "lightning_gradguard", "run", *arguments], capture_output=True)
    files = sorted(Path().rglob("*"))
    shutil.rmtree("tools/__pycache__", ignore_errors=True)
    plain = subprocess.run([sys.executable, *arguments], capture_output=True)
    assert files == sorted(Path().rglob("*"))
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (1, plain.stdout, plain.stderr)


def test_front_ends_import_no_lightning():
    code = (
        "import sys; from lightning_gradguard import LoopGuard; import lightning_gradguard.frontends.loop.marked_loops"
    )
    code += "; sys.exit(any(name in sys.modules for name in ('lightning', 'pytorch_lightning', 'lightning_fabric')))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_module_exit_code_and_installed_packages():
    result = run(
        """
        import sys, kit, wave
        print("seen", sys.argv[1:], __spec__.name, "__gradguard__" in vars(wave))
        sys.exit(7)
        """,
        "--action",
        "x",
        command=["-m", "program"],
    )
    assert (result.code, result.value("seen")) == (7, "['--action', 'x'] program False")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "cannot read"),
        (["-m", "no.such"], "no module named no.such"),
        (["--action", "skipp", "x.py"], "Did you mean 'skip'"),
        (["--time-limit", "-1", "x.py"], "time_limit must be"),
    ],
)
def test_bad_calls(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [])
    assert cli.main(["run", *arguments]) == 2 and message in capsys.readouterr().err


def test_stop_leaves_the_loops_and_lets_the_script_finish():
    result = run(EPOCHS, guard=["--action", "stop"])
    assert (result.code, result.value("last"), result.value("finite")) == (0, "0 5", "True")


def test_skip_from_the_environment_lists_the_record(monkeypatch):
    monkeypatch.setenv("GRADGUARD_ACTION", "skip")
    result = run(EPOCHS)
    assert (result.code, result.value("last"), result.value("finite")) == (0, "2 7", "True")
    assert "`data.dataset[45]`" in result.output and "skipped 3 optimizer steps" in result.output


def test_skip_of_a_step_that_raises():
    source = EPOCHS.replace("(model(x) - y).square()", "torch.distributions.Normal(model(x), 1).log_prob(y).neg()")
    result = run(source, guard=["--action", "skip"])
    assert (result.code, result.value("last"), result.blamed) == (0, "2 7", {("nonfinite_input", None)})


@pytest.mark.parametrize(
    "loop",
    [
        "[step(x, y) for x, y in data]",
        "for epoch in range(2):\n    list(map(lambda batch: step(*batch), data))",
        "for x, y in data:\n    optimizer = adam(model)\n    step(x, y)",
    ],
)
def test_update_with_no_step_is_checked_and_nothing_is_replayed(loop):
    result = run(SETUP + loop)
    (finding,) = result.alarms
    assert "GradGuardError" in result.output and result.output.count("called\n") == 6
    assert finding["certainty"] == "unlocated" and "model.0.weight" in finding["parameters"] and finding["notes"]


@pytest.mark.parametrize("ending", ["    raise ValueError('after the epoch')", "        if index == 3: raise Done"])
def test_no_replay_of_an_epoch_or_for_an_exception_that_leaves_the_loop(ending):
    source = EPOCHS.replace('    print("last", epoch, index)', ending)
    result = run("class Done(Exception): pass\n" + source, "--fixed")
    assert result.output.count("called\n") == (4 if "Done" in ending else 8) and result.findings == []


def test_training_on_another_thread():
    source = f"{SETUP}\ndef fit():\n    for x, y in data:\n        step(x, y)\nimport threading\n"
    result = run(source + "thread = threading.Thread(target=fit)\nthread.start()\nthread.join()")
    assert result.blamed == {("nonfinite_input", None)}


def test_says_when_nothing_was_guarded():
    result = run(f"{SETUP}\nfor x, y in data:\n    model(x).sum().backward()\n    model[0].bias.data -= 0.1", "--fixed")
    assert result.code == 0 and result.output.count("nothing was guarded") == 1


def test_marked_code_suits_compilers_and_workers():
    source = """
        import dis, pickle, torch
        from kit import adam, loader, network, report

        def njit(function):
            assert not any("WITH" in op.opname for op in dis.get_instructions(function))
            return function

        @njit
        def decorated(x):
            for _ in range(2):
                x.sum()

        def passed(x):
            for _ in range(2):
                x.sum()

        def layers(x):
            for layer in model:
                x = layer(x)
            return x * next(model.parameters()).numel()

        def backend(graph, inputs):
            print([str(node.target) for node in graph.graph.nodes if node.op != "placeholder"])
            return graph

        njit(passed)
        model = network()
        optimizer, compiled = adam(model), torch.compile(layers, backend=backend, fullgraph=True)
        for x, y in loader():
            optimizer.zero_grad()
            compiled(x).square().mean().backward()
            optimizer.step()
            pickle.loads(pickle.dumps(globals().get("__gradguard__")))
        report(model)
        """
    plain, guarded = run(source, guard=None), run(source)
    assert plain.code == 0 and guarded.output == plain.output


def test_module_is_main_also_for_spawned_workers():
    Path("project").mkdir()
    Path("project/__init__.py").write_text("import multiprocessing\n")
    Path("project/train.py").write_text(
        "import multiprocessing, sys\n"
        "class Batch: pass\n"
        "def make(): return Batch()\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(type(pool.apply(make)) is Batch, __spec__.name, __package__, __cached__, sys.argv)\n"
    )
    plain, guarded = (
        subprocess.run([sys.executable, *start, "-m", "project.train"], capture_output=True, timeout=60)
        for start in ([], ["-m", "lightning_gradguard", "run"])
    )
    assert plain.stdout.startswith(b"True") and (guarded.returncode, guarded.stdout) == (0, plain.stdout)


def test_lightning_gets_the_callback():
    result = run(
        """
        import lightning as L
        from kit import adam, loader, network, report

        class Module(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()

            def training_step(self, batch):
                return (self.net(batch[0]) - batch[1].log()).square().mean()  # origin

            def configure_optimizers(self):
                return adam(self)

        for fold in range(2):
            module = Module()
            L.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(module, loader())
        report(module)
        """,
        guard=["--action", "skip", "--report-dir", "reports"],
    )
    assert result.blamed == {("nonfinite_forward", True)} and result.value("finite") == "True"
    assert "report:  reports/" in result.output and "nothing was guarded" not in result.output
