"""Which loops `gradguard run` marks: those that can reach a backward pass, and no others."""

import ast
import textwrap
from pathlib import Path

import pytest

from lightning_gradguard.frontends.loop.call_graph import CallGraph
from lightning_gradguard.frontends.loop.marking import compile_marked
from lightning_gradguard.source.text import codes_in

STEP = "def step(batch):\n    model(batch).backward()\n"
PROGRAMS = {
    "directly": """
        for epoch in range(3):  # trains
            for x in loader:  # trains
                model(x).backward()
                for p in model.parameters():
                    print(norm(p.grad))
            while score(model) < 1:
                env.step(model(x))
        """,
    "by a gradient": """
        for x in loader:  # trains
            apply(torch.autograd.grad(model(x), weights))
        """,
    "through functions": """
        def epoch():
            for x in loader:  # trains
                losses.append(step(x))
        def distance(a, b):
            for p in a:
                total.append(min(p, helper(b)))
        for _ in range(3):  # trains
            result = epoch()
        for loss in losses:
            print(result, format(loss), distance(loss, 1))
        """,
    "as an argument": """
        def fit(model, function, metric):
            for x in loader:  # trains
                function(x)
            for x in loader:
                metric(model(x))
        fit(model, step, metric=accuracy)
        """,
    "wrapped": """
        fast, later = torch.compile(step), lambda: step(0)
        for x in loader:  # trains
            fast(x)
        for x in loader:  # trains
            later()
        """,
    "from a factory": """
        def make():
            def inner(x):
                step(x)
            return inner
        made = make()
        for x in loader:  # trains
            made(x)
        """,
    "from a table": """
        TABLE, hooks, OTHERS = {"a": step}, [], {"b": print}
        hooks.append(step)
        for x in loader:  # trains
            TABLE[name](x)
        for hook in hooks:  # trains
            hook(x)
        for x in loader:
            OTHERS[name](x)
        """,
    "by a method": """
        class Agent:
            def __init__(self, update):
                self.kept = update
            def learn(self):
                self.kept(0)
            def act(self):
                for layer in self.layers:
                    x = layer(x)
        class Stepper:
            def __call__(self):
                step(0)
        agent, stepper = Agent(step), Stepper()
        while True:  # trains
            for _ in range(9):
                env.step(agent.act())
            agent.learn()
        while True:  # trains
            stepper()
        """,
    "a closure": """
        def train():
            def closure():
                step(0)
            for _ in range(3):  # trains
                optimizer.step(closure)
        """,
    "a variable of the same name": """
        def report(step):
            for name in names:
                log(name, step)
        def backward(observations):
            for each in observations:
                beta = np.dot(beta, each)
        """,
    "in other files": """
        import engine.inner, helpers
        from engine import Runner
        from far import descend as go
        from starred import *
        for x in loader:  # trains
            engine.inner.train_step(x)
        for x in loader:  # trains
            Runner().advance()
        for x in loader:  # trains
            go(x)
        for x in loader:  # trains
            exported(x)
        for x in loader:
            helpers.tokenize(x)
        """,
}
FILES = {
    "engine/__init__.py": "from .runner import Runner",
    "engine/runner.py": "from . import inner\nclass Runner:\n    def advance(self):\n        inner.train_step(0)",
    "engine/inner.py": "def train_step(x):\n    x.backward()",
    "helpers.py": "def tokenize(x):\n    return x.split()",
    "starred.py": "def exported(x):\n    x.backward()",
    "added_to_the_path_later/far.py": "def descend(x):\n    x.backward()",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_marked_loops(name, monkeypatch):
    source = STEP + textwrap.dedent(PROGRAMS[name])
    for path, text in (FILES | {"train.py": source}).items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    expected = {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# trains")}
    assert CallGraph().training_loops("train.py") == expected


def test_in_a_large_code_base_a_name_does_not_spread_and_most_is_not_read(monkeypatch):
    plain = "def helper(x):\n    for item in x:\n        print(item)\n" + "# filler\n" * 70_000
    files = {f"plain{number}": plain for number in range(4)}
    files["optimizer"] = "class Wrapper:\n    def step(self):\n        self.inner.zero_grad()"
    files["ranges"] = "def walk(self):\n    for part in self.parts:\n        print(self.step)"
    files["chain"] = "def f0():\n    loss.backward()\n" + "".join(f"def f{n + 1}():\n    f{n}()\n" for n in range(20))
    files["train"] = f"import {', '.join(files)}\n" + "".join(
        f"for x in loader:\n    {call}()\n" for call in ("wrapper.step", "chain.f5", "chain.f20", "ranges.walk")
    )
    for name, text in files.items():
        Path(f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    parsed, parse = [], ast.parse
    monkeypatch.setattr(ast, "parse", lambda text, *rest, **more: parsed.append(text) or parse(text, *rest, **more))
    graph = CallGraph()
    assert graph.training_loops("train.py") == {2, 4} and not graph.training_loops("ranges.py")
    assert parsed.count(plain) == 2


def test_other_functions_keep_their_bytecode():
    source = STEP + textwrap.dedent(PROGRAMS["through functions"])
    Path("train.py").write_text(source)
    marked = compile_marked(source, "train.py", {}, CallGraph().training_loops("train.py"))
    plain = compile(source, "train.py", "exec")
    changed = [one.co_name for one, other in zip(codes_in(marked), codes_in(plain), strict=True) if one != other]
    assert changed == ["<module>", "epoch"]
