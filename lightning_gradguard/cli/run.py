"""`gradguard run`: start a script or module as Python would, with its training loops instrumented."""

from __future__ import annotations

import argparse
import atexit
import builtins
import dataclasses
import importlib.util
import os
import sys
import threading
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType, TracebackType

from lightning_gradguard.cli.lookup import BadCall, complain
from lightning_gradguard.finding import GradGuardError
from lightning_gradguard.frontends.loop.marking import compile_marked
from lightning_gradguard.frontends.loop.program import Program
from lightning_gradguard.kinds import KINDS
from lightning_gradguard.options import ACTIONS, PARSERS, Options, parse_options
from lightning_gradguard.support.ownership import claim, claim_package, in_package

SUMMARY = "run a training script under guard, with no change to it"
_DESCRIPTION = """\
Run a plain PyTorch loop, Fabric, Accelerate, transformers' Trainer or Lightning's, with every check on.
The options are those of GradGuard, and may also come from GRADGUARD_<OPTION>. The exit code is the script's.

examples:
  gradguard run train.py --epochs 3
  gradguard run --action skip -m project.train
  torchrun --nproc-per-node 8 -m lightning_gradguard run train.py"""
_FLAGS = {
    "action": "on an error: raise before the update, skip it, stop training, or only warn",
    "report_dir": "a folder or URL for findings",
    "ignore": "a kind to leave alone, everywhere or in the parameters that match",
    "save_repro": "under Lightning, also store the failing batches for `gradguard replay`",
    "audit": "replay some healthy steps, to find what live steps cannot show",
    "spike_factor": "a gradient norm this many times its recent median is a spike",
    "time_limit": "seconds that one diagnosis may take",
    "skip_spikes": "with --action skip, also drop the updates of gradient spikes",
    "hold_scheduler": "with --action skip, keep schedulers from advancing on a skipped step",
    "max_consecutive_skips": "stop when more steps than this would be skipped in a row",
    "max_skip_share": "stop when more than this share of the recent steps would be skipped",
    "repro_megabytes": "the most that one repro may hold",
    "log_statistics": "under Lightning and transformers, also log gradient norms",
    "log_depth": "with --log-statistics, log each module's norm down to this depth",
    "replay": "run a failed step again, to find its line",
    "sync": "when a step's statistics are read: eager, deferred or auto",
    "record_fields": "fields of a record whose values a finding may show",
    "stop_on": "a kind whose warnings end the run",
    "rewind": "keep a good state in host memory, and go back to it after a blow-up",
}
_MAIN_NAMES: tuple[str, ...] = "__main__", "__mp_main__"
_NOTHING_GUARDED = "nothing was guarded: nothing trained in this process (spawned children are not covered)"


def main(argv: list[str]) -> int:
    parser = _parser()
    try:
        given, name, arguments, is_module = _split(parser, argv)
        _claim_sources(given.pop("source", ""))
        options = parse_options("gradguard run", tuple(KINDS), given)
    except SystemExit as exit:
        return int(exit.code or 0)
    except (BadCall, ValueError) as error:
        complain(error)
        return 2
    if options.report_dir is not None and "://" not in options.report_dir:  # the script may change its directory
        options = dataclasses.replace(options, report_dir=os.path.abspath(options.report_dir))
        given["report_dir"] = options.report_dir or ""
    program = Program(options, {"GRADGUARD": "1"} | {f"GRADGUARD_{key.upper()}": value for key, value in given.items()})
    return _run(program, name, arguments, is_module, options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gradguard run",
        usage="gradguard run [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    defaults = Options(())
    for name in PARSERS:
        flag, default = "--" + name.replace("_", "-"), getattr(defaults, name)
        about = _FLAGS[name]
        if isinstance(default, bool):
            parser.add_argument(
                flag, action=argparse.BooleanOptionalAction, help=f"{about} (default: {str(default).lower()})"
            )
        elif isinstance(default, tuple):
            metavar = {"ignore": "KIND[:GLOB]", "stop_on": "KIND"}.get(name, "NAME[,NAME]")
            parser.add_argument(flag, action="append", metavar=metavar, help=f"{about}; may be repeated")
        else:
            metavar = {"report_dir": "DIR", "action": "|".join(ACTIONS)}.get(name, "VALUE")
            parser.add_argument(
                flag, metavar=metavar, help=f"{about} (default: {'./gradguard' if default is None else default})"
            )
    parser.add_argument(
        "--source", action="append", metavar="PKG", help="also follow an installed package's loops; may be repeated"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _split(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[dict[str, str], str, list[str], bool]:
    """Parse ``argv`` into the guard's options, the script or module, its arguments, and whether it is a module."""
    parsed = vars(parser.parse_args(argv))
    module, script = parsed.pop("module"), parsed.pop("script")
    command = argv[len(argv) - len(module or ()) - len(script) :]
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise BadCall("name a script, or a module after -m, as in `gradguard run train.py`")
    given = {name: value for name in PARSERS if (value := os.environ.get(f"GRADGUARD_{name.upper()}", "").strip())}
    if (switch := os.environ.get("GRADGUARD", "").strip().lower()) in ACTIONS:
        given.setdefault("action", switch)
    given |= {name: ",".join(v) if isinstance(v, list) else str(v) for name, v in parsed.items() if v is not None}
    return given, command[0], command[1:], module is not None


def _claim_sources(packages: str) -> None:
    for name in filter(None, map(str.strip, packages.split(","))):
        name = name.replace("-", "_")  # as pip spells it
        if name.partition(".")[0] in ("torch", "lightning_gradguard", *sys.stdlib_module_names):
            raise BadCall(f"--source takes a package that has a training loop, not {name}")
        if not name.replace(".", "_").isidentifier() or importlib.util.find_spec(name.partition(".")[0]) is None:
            raise BadCall(f"--source takes the name by which a package is imported, and none is called {name}")
        claim_package(name)


def _run(program: Program, name: str, arguments: list[str], is_module: bool, options: Options) -> int:
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    replaced = {alias: sys.modules[alias] for alias in _MAIN_NAMES if alias in sys.modules}
    program.install()
    try:
        sys.modules.update(dict.fromkeys(replaced, main))  # first, since a package may import `multiprocessing`
        exec(_load(program, name, arguments, main, is_module=is_module), vars(main))
    except BadCall as error:
        sys.modules.update(replaced)
        program.close(is_complete=False)
        complain(error)
        return 2
    except SystemExit as exit:
        if _finish(program, options, is_complete=not exit.code):
            return 1
        raise
    except BaseException as error:
        if not program.is_forked:
            program.explain(error)
        _print(error)
        _finish(program, options, is_complete=False)
        if isinstance(error, KeyboardInterrupt):
            sys.excepthook = lambda *_: None  # Python then ends by the signal, as shells expect
            raise
        return 1
    return _finish(program, options, is_complete=True)


def _load(program: Program, name: str, arguments: list[str], main: ModuleType, *, is_module: bool) -> CodeType:
    """Set up `sys.argv`, `sys.path` and the main module's attributes, and compile its code."""
    is_folder = not is_module and os.path.isdir(name)
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    if is_folder:
        sys.path[: not sys.flags.safe_path] = [os.path.abspath(name)]
    sys.argv = ["-m" if is_module else name, *arguments]
    spec = _find_module(name) if is_module else None
    path = str(spec.origin) if spec else os.path.abspath(os.path.join(name, "__main__.py") if is_folder else name)
    sys.argv[0], loader = path if spec else name, SourceFileLoader(spec.name if spec else "__main__", path)
    vars(main).update(__file__=path, __cached__=spec and spec.cached, __loader__=loader)
    vars(main).update(__spec__=spec, __package__=spec and spec.parent)
    claim(path)
    try:
        if spec is not None:
            spec.loader = loader
            loader.get_code(spec.name)  # Python keeps this module too in `__pycache__`
        text = importlib.util.decode_source(loader.get_data(path))
    except OSError as error:
        raise BadCall(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadCall(f"{path} is not Python source") from None
    return compile_marked(text, path, vars(main), program.call_graph.training_loops(path))


def _find_module(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError) as error:
        if isinstance(error, ModuleNotFoundError) and not name.startswith(error.name or ""):
            raise  # from the package's own imports
        spec = None
    if spec is not None and spec.submodule_search_locations is not None:
        return _find_module(f"{name}.__main__")
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise BadCall(f"there is no module named {name} with Python source")
    return spec


def _finish(program: Program, options: Options, *, is_complete: bool) -> int:
    """Close the guard, or defer that to exit while threads still run. Return 1 if its last checks fail, else 0."""
    if program.is_forked:
        return 0
    if any(not (thread.daemon or thread is threading.current_thread()) for thread in threading.enumerate()):
        # They may still be training. Python tells idle pools to quit, and waits for all, before it runs this.
        atexit.register(_close, program, options, is_complete=is_complete)
        return 0
    return _close(program, options, is_complete=is_complete)


def _close(program: Program, options: Options, *, is_complete: bool) -> int:
    try:
        program.close(is_complete=is_complete)
    except GradGuardError as error:
        _print(error)
        return 1
    if is_complete and not program.has_guarded:
        complain(_NOTHING_GUARDED)
    elif options.save_repro and program.findings:
        complain("no repro was saved, since that needs a LightningModule")
    return 0


def _print(error: BaseException) -> None:
    """Print an uncaught exception as Python would, without the guard's own frames."""
    seen: set[int] = set()
    pending: list[BaseException | None] = [error]
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = _without_own_frames(each.__traceback__)
            pending += [each.__cause__, each.__context__]
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    sys.excepthook(type(error), error, error.__traceback__)


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        kept += [] if in_package(file, "lightning_gradguard") or file.startswith("<frozen importlib") else [entry]
        entry = entry.tb_next
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entry
