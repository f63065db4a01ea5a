"""The manual against the product: its code blocks run, and its tables and links are true."""

import argparse
import ast
import importlib
import inspect
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import lightning_gradguard
from benchmarks.loopback import free_port
from lightning_gradguard import cli
from lightning_gradguard.kinds import KINDS
from lightning_gradguard.options import PARSERS
from tests.frontends.loop.launch import run

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
FILES = dict(re.findall(r"(?s)```python\n# (\w+\.py)\n(.*?)```", "".join(PAGES.values())))
FIRST_EXAMPLE = "from train import *\n"  # which the fragments on other pages go on from
COMMAND_LINE = """
import sys
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
cli = LightningCLI(BoringModel, args=["fit", "--config", sys.argv[1], "--trainer.max_epochs=1"])
assert "GradGuard" in [type(each).__name__ for each in cli.trainer.callbacks]
"""


def blocks(language):
    found = ((name, re.findall(rf"(?s)```{language}\n(.*?)```", text)) for name, text in PAGES.items())
    return [pytest.param(code, id=f"{name}-{at}") for name, codes in found for at, code in enumerate(codes)]


def rows_under(page, header):
    table = PAGES[page].partition(header)[2].partition("\n\n")[0]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in table.splitlines()[2:]]


@pytest.fixture
def files(monkeypatch):
    """The programs that the manual tells its reader to save."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    for name, source in FILES.items():
        Path(name).write_text(source)
    return [Path(name).absolute() for name in FILES]


def test_every_block_is_of_a_language_that_is_run():
    assert {word for text in PAGES.values() for word in re.findall(r"(?m)^```(\w+)", text)} == {
        "python",
        "sh",
        "yaml",
        "text",
    }


@pytest.mark.parametrize("code", [each for each in blocks("python") if not each.values[0].startswith("# ")])
def test_python(code, files):
    if "transformers" in code:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("transformers.trainer")  # here, and not in the child
    is_whole = code.startswith("import ")
    result = run(code if is_whole else FIRST_EXAMPLE + code, guard=None, beside=files, ranks=1 + ("devices=2" in code))
    assert result.code == 0 and not (is_whole and result.alarms), result.output


@pytest.mark.parametrize("code", blocks("yaml"))
def test_yaml(code):
    (config := Path("config.yaml").absolute()).write_text(code)
    result = run(COMMAND_LINE, str(config), guard=None)
    assert result.code == 0, result.output


@pytest.mark.parametrize("code", blocks("sh"))
def test_shell(code, files):
    for line in code.splitlines():
        command = shlex.split(line, comments=True)
        if command[0] == "pip":  # `.ci/install-newest` does that
            continue
        program = [sys.executable, *["-m", "lightning_gradguard"] * (command[0] == "gradguard")]
        done = subprocess.run([*program, *command[1:]], capture_output=True, text=True, check=False)
        # The README's `train.py` stands for the reader's own, and the one at hand has a fault.
        fails = "# exit 1" in line or command == ["gradguard", "run", "train.py"]
        assert done.returncode == fails and "nonfinite_forward" * fails in done.stdout + done.stderr, line


def test_table_of_options():
    defaults = inspect.signature(lightning_gradguard.GradGuard).parameters
    rows = {
        name.strip("`"): ast.literal_eval(default.strip("`"))
        for name, default, _ in rows_under("options.md", "| Option |")
    }
    assert rows == {name: list(d) if isinstance(d := defaults[name].default, tuple) else d for name in PARSERS}


def test_table_of_commands():
    def flags_of(parser):
        return {each.option_strings[-1] for each in parser._actions if each.option_strings} - {"--help"}

    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    expected = {name: flags_of(parser) for name, parser in commands.choices.items()}
    options = {f"--{no}{name.replace('_', '-')}" for name in PARSERS for no in ("", "no-")}
    expected["run"] = flags_of(cli.run._parser()) - options
    rows = rows_under("command.md", "| Command |")
    assert {row[0].strip("`").split()[0]: set(re.findall(r"`(.*?)`", row[1])) for row in rows} == expected


def test_public_names():
    sentence = PAGES["options.md"].partition("The public names are")[2].partition(".")[0]
    assert set(re.findall(r"`(\w+)`", sentence)) == set(lightning_gradguard.__all__)


def test_kinds_and_make_targets_exist():
    named = {kind for row in rows_under("silent.md", "| You see |") for kind in re.findall(r"`(\w+)`", row[1])}
    assert named and named <= set(KINDS)
    targets = set(re.findall(r"`make ([\w-]+)", "".join(PAGES.values()) + (ROOT / "CONTRIBUTING.md").read_text()))
    assert targets and targets <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))


def test_reading_commands_import_no_torch(files):
    folder = run("import runpy; runpy.run_path('train.py', run_name='__main__')", guard=None, beside=files).folder
    calls = [["show", str(folder)], ["report", str(folder)], ["explain", "graph_cut"]]
    code = f"import sys, lightning_gradguard.cli as c; sys.exit(any(map(c.main, {calls})) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode == 0


def test_length():
    assert sum(len(text.split()) for text in PAGES.values()) < 14_000


def test_links_in_the_manual_lead_somewhere():
    root = Path(__file__).parents[1]
    for page in (*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("benchmarks/**/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and not target.is_symlink(), (page.name, path)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                page.name,
                anchor,
            )
