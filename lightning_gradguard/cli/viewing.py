"""`gradguard show`, `report` and `explain`. None of them imports torch, so they start at once on a login node."""

from __future__ import annotations

import argparse
import difflib
import json
import shlex
import sys

from lightning_gradguard.cli.lookup import BadCall, Stored, complain, find_findings, find_skipped, names_one_finding
from lightning_gradguard.kinds import KINDS
from lightning_gradguard.report import manual, skipped, text
from lightning_gradguard.repro import files as repro_files
from lightning_gradguard.serialization import UnreadableFile, to_json
from lightning_gradguard.support import words

REPORT_NAME = "report.html"


def show(arguments: argparse.Namespace) -> int:
    if arguments.path.is_file() and arguments.path.match(skipped.PATTERN):
        return _show_skipped(arguments)
    found, complete = find_findings(arguments.path)
    single = names_one_finding(arguments.path)
    if arguments.json:
        records = [json.loads(to_json(stored.finding)) | {"path": str(stored.path)} for stored in found]
        print(json.dumps(records[0] if single else records, indent=2))
    elif single or len(found) == 1:
        print(text.render(found[0].finding, found[0].path, colour=text.wants_colour(sys.stdout)), end="")
        for line in _about_repro(found[0]):
            print(text.printable(line))
    else:
        for path, finding in found:
            origin = finding.origin
            place = f"at {text.location(origin)}, " if origin is not None and origin.line else ""
            print(text.headline(finding))
            print(text.printable(f"  {place}{text.when(finding)}"), text.printable(f"  {path.parent}"), sep="\n")
        print(text.printable(f"{words.counted(len(found), 'finding')} under {arguments.path}"))
    return max(0 if single or arguments.json else _show_skipped(arguments), 0 if complete else 2)


def _show_skipped(arguments: argparse.Namespace) -> int:
    lists, complete = find_skipped(arguments.path)
    for folder, entries in lists.items():
        lines = (
            [json.dumps(entries, indent=2)] if arguments.json else map(text.printable, skipped.summary(entries, folder))
        )
        print(*([] if arguments.path.is_file() else [""]), *lines, sep="\n")
    return 0 if complete else 2


def _about_repro(stored: Stored) -> list[str]:
    if stored.repro is None:
        return []
    try:
        manifest = repro_files.read_manifest(stored.repro)
    except (UnreadableFile, OSError) as error:
        return [f"repro:   cannot be read: {error}"]
    command = f"replay:  gradguard replay {shlex.quote(str(stored.path.parent))} --model package.module:factory"
    omissions = [f"left out of the repro: {omission}" for omission in repro_files.omissions(manifest)]
    return [command, *omissions] if manifest["steps"] else omissions


def report(arguments: argparse.Namespace) -> int:
    from lightning_gradguard.report import html  # the other commands need no jinja2

    found, complete = find_findings(arguments.path)
    for stored in list(found):
        try:
            html.render([stored.finding])
        except Exception as error:  # `evidence` is free in form, so only drawing it shows whether it is sound
            complain(f"cannot read {stored.path}: its evidence is damaged ({words.first_line(error)})")
            found.remove(stored)
            complete = False
    if not found:
        raise BadCall(f"there are no findings under {arguments.path}")
    output = arguments.output or (arguments.path.parent if arguments.path.is_file() else arguments.path)
    output = output / REPORT_NAME if output.is_dir() else output
    try:
        output.write_text(html.render([stored.finding for stored in found]), "utf-8", errors="backslashreplace")
    except OSError as error:
        raise BadCall(f"cannot write {output}: {error.strerror}; choose another place with --output") from None
    print(text.printable(str(output)))
    return 0 if complete else 2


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
