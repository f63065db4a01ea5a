"""The `gradguard` command: its arguments and exit codes."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from lightning_gradguard.cli import run, viewing
from lightning_gradguard.cli.lookup import BadCall, complain

_PATH = "a finding.json, its folder, or any folder above it"
_DEFAULTS = " and ".join(f"./{name}" for name in viewing.DEFAULT_FOLDERS)
_EXIT_CODES = """\
exit codes:
  0  done; for `replay`, the stored steps ran and passed
  1  `replay`: the steps fail again; `show --fail-on`: there is such a finding
  2  a bad call or file, or a replay that could not tell"""
_REPLAY = """\
Run the steps that `GradGuard(save_repro=True)` stored, in one process, on your code as it is now.
Replay before you change anything, to see the failure recur (exit 1); then after your fix (exit 0).

Name your LightningModule's class, which gets the hyperparameters that it saved; or the run's config;
or a factory, which takes no arguments and returns the module, or `module, callbacks`. Weights,
buffers, random states and whatever training had changed are put back. What only your constructor
sets stays as you set it, so that a fix there counts.

examples:
  gradguard replay gradguard/step17-rank1-nonfinite_forward --model train:Net --pdb
  gradguard replay lightning_logs/version_0/gradguard --config lightning_logs/version_0/config.yaml"""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "run":  # the rest is the script's, and so are its output and its exit code
        return run.main(list(argv[1:]))
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as exit:
        return int(exit.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = arguments.run(arguments)
        sys.stdout.flush()
    except BadCall as error:
        complain(error)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:  # left to Python, this would exit with 1, which means that the failure recurs
        traceback.print_exc()
        complain("the command could not finish, for the reason above")
    else:
        return code
    return 2


def _replay(arguments: argparse.Namespace) -> int:
    from lightning_gradguard.cli import replay  # it imports torch and Lightning, which takes seconds

    return replay.run(arguments)


def _parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "gradguard",
        description="Run a script under guard; read and replay what was found.",
        epilog=_EXIT_CODES,
        formatter_class=layout,
    )
    parser.add_argument("--version", action="version", version=f"gradguard {metadata.version('lightning-gradguard')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, action: Callable[[argparse.Namespace], int], summary: str, more: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=more, epilog=_EXIT_CODES, formatter_class=layout)
        added.set_defaults(run=action)
        return added

    commands.add_parser("run", help=run.SUMMARY)

    show = command(
        "show",
        viewing.show,
        "print a finding, or list a run's findings",
        "Print one finding in full, or list a folder's. Skipped batches are summed up by record.",
    )
    show.add_argument("path", metavar="PATH", type=Path, nargs="?", help=f"{_PATH} (default: {_DEFAULTS})")
    show.add_argument(
        "--fail-on",
        metavar="SEVERITY",
        type=str.lower,
        choices=viewing.SEVERITIES,
        help="exit with 1 if there is a finding this severe or more: info, warning or error",
    )
    show.add_argument("--json", action="store_true", help="print an object for a finding, a list for a folder above")

    replay = command("replay", _replay, "run the failing steps again, or verify a fix", _REPLAY)
    replay.add_argument("path", metavar="PATH", type=Path, help="a finding's folder, or one above with a single repro")
    replay.add_argument(
        "--model",
        metavar="MODULE:NAME",
        help="your LightningModule's class or a factory, as `train:Net` or `train.py:build`",
    )
    replay.add_argument("--config", metavar="FILE", type=Path, help="a LightningCLI config.yaml, or an hparams.yaml")
    replay.add_argument("--pdb", action="store_true", help="open the debugger in your code, at the failing op")
    replay.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave these weights, attributes or optimizers (`optimizer0`) as the factory made them; may be repeated",
    )
    replay.add_argument("--precision", help="a Lightning precision such as 32-true (default: the run's)")
    replay.add_argument("--device", choices=("cpu", "cuda"), help="default: the run's if there is one here, else cpu")

    report = command(
        "report",
        viewing.report,
        "write one self-contained HTML page",
        "Write the findings as one HTML page, with source and plots. It needs no network and no other file.",
    )
    report.add_argument("path", metavar="PATH", type=Path, help=_PATH)
    report.add_argument("-o", "--output", metavar="FILE", type=Path, help=f"default: {viewing.REPORT_NAME} in PATH")

    explain = command(
        "explain",
        viewing.explain,
        "print the page on a kind of fault",
        "Print what a kind means, why it happens and how to fix it, with a broken and a fixed example.",
    )
    explain.add_argument("kind", metavar="KIND", nargs="?", help="such as inplace_conflict; leave it out for a list")
    return parser
