"""`gradguard show`, `report` and `explain`. None of them imports torch, so they start at once on a login node."""

from __future__ import annotations

import argparse
import difflib
import itertools
import json
import sys
from collections import defaultdict
from pathlib import Path

from lightning_gradguard.cli.lookup import BadCall, Reader, Stored
from lightning_gradguard.finding import text
from lightning_gradguard.kinds import KINDS
from lightning_gradguard.report import manual, skipped
from lightning_gradguard.serialization import strict, to_json
from lightning_gradguard.support import words

REPORT_NAME = "report.html"
DEFAULT_FOLDERS = ("gradguard", "lightning_logs")
SEVERITIES = ("info", "warning", "error")


def show(arguments: argparse.Namespace) -> int:
    paths = [arguments.path] if arguments.path else [Path(name) for name in DEFAULT_FOLDERS if Path(name).is_dir()]
    if not paths and not arguments.fail_on:  # a run with no finding makes no folder, and must pass
        raise BadCall(f"name a path: there is no {' or '.join(DEFAULT_FOLDERS)} here")
    reader = Reader(*paths)
    found = reader.findings(text.render)
    if arguments.json:
        _print_json(reader, found)
    else:
        _print_text(reader, found, words.listing(paths) if paths else ".")
    failing = SEVERITIES[SEVERITIES.index(arguments.fail_on) :] if arguments.fail_on else ()
    return reader.exit_code or int(any(stored.finding.severity in failing for stored in found))


def _print_text(reader: Reader, found: list[Stored], where: str) -> None:
    if len(found) == 1:
        message = text.render(found[0].finding, found[0].path, colour=text.wants_colour(sys.stdout))
        print(message.rstrip("\n"), *map(text.printable, found[0].repro_notes), sep="\n")
    elif not (reader.names_one_finding or reader.names_a_list):
        runs = [stored.path.parent.parent for stored in found]
        for at, (path, finding, _) in enumerate(found):
            if len(set(runs)) > 1 and runs[at] not in runs[:at]:
                print(*[""] * bool(at), text.printable(f"== {runs[at]} =="), sep="\n")
            origin = finding.origin
            place = f"at {text.location(origin)}, " if origin is not None and origin.line else ""
            print(text.headline(finding))
            print(text.printable(f"  {place}{text.when(finding)}"), text.printable(f"  {path.parent}"), sep="\n")
        print(text.printable(f"{words.counted(len(found), 'finding')} under {where}"))
    tallies: defaultdict[Path, skipped.Tally] = defaultdict(skipped.Tally)
    reader.skipped_batches(lambda folder, entry: tallies[folder].add(entry))
    for folder, tally in tallies.items():
        print(*[""] * (not reader.names_a_list), *map(text.printable, tally.summary(folder)), sep="\n")


def _print_json(reader: Reader, found: list[Stored]) -> None:
    if reader.names_a_list:  # entry by entry, since a list may be larger than memory
        separators = itertools.chain([""], itertools.repeat(","))
        print("[", end="")
        reader.skipped_batches(lambda _, entry: print(next(separators), json.dumps(strict(entry)), sep="\n  ", end=""))
        print("\n]")
        return
    objects = [json.loads(to_json(stored.finding)) | {"path": str(stored.path)} for stored in found]
    if objects or not reader.names_one_finding:
        print(json.dumps(objects[0] if reader.names_one_finding else objects, indent=2))
    reader.check_skipped_batches()


def report(arguments: argparse.Namespace) -> int:
    from lightning_gradguard.report import html  # the other commands need no jinja2

    reader = Reader(arguments.path)
    found = reader.findings(lambda finding: html.render([finding]))
    reader.check_skipped_batches()
    if not found and reader.exit_code:
        return reader.exit_code
    if not found:
        raise BadCall(f"there are no findings under {arguments.path}")
    output = arguments.output or (arguments.path.parent if arguments.path.is_file() else arguments.path)
    output = output / REPORT_NAME if output.is_dir() else output
    try:
        output.write_text(html.render([stored.finding for stored in found]), "utf-8", errors="backslashreplace")
    except OSError as error:
        raise BadCall(f"cannot write {output}: {error.strerror}; choose another place with --output") from None
    print(text.printable(str(output)))
    return reader.exit_code


def explain(arguments: argparse.Namespace) -> int:
    if arguments.kind is None:
        width = max(map(len, KINDS))
        print(*(f"{kind:{width}}  {manual.title(kind)}" for kind in KINDS), sep="\n")
        return 0
    kind = arguments.kind.strip().lower().replace("-", "_")
    if kind not in KINDS:
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(kind, KINDS, n=1))
        raise BadCall(f"{arguments.kind!r} is not a kind.{hint} `gradguard explain` lists them.")
    print(manual.page(kind), end="")
    return 0
