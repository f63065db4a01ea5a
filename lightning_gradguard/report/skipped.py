"""The list of skipped batches, with one line of JSON for each, and its summary by dataset record."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from lightning_gradguard.finding import Finding, Record, text
from lightning_gradguard.serialization.reading import MIB, UnreadableFile, conform, parse, read_lines
from lightning_gradguard.support import words

FILE_NAME, PATTERN = "skipped.jsonl", "skipped*.jsonl"
SCHEMA = 1

_LARGEST, _LONGEST_LINE = 1024 * MIB, 16 * MIB
_MOST_PASSED_OVER = 1000  # damaged or blank lines; a crash tears one, so a file with more is no list


class Entry(TypedDict):
    """The part of a line that the summary needs."""

    global_step: int
    rank: int
    cause: str
    records: list[Record]


def line_for(finding: Finding) -> bytes:
    when = {name: getattr(finding, name) for name in ("epoch", "batch_idx", "global_step", "rank", "kind")}
    entry = {"schema": SCHEMA, **when, "cause": text.cause(finding), "records": finding.records}
    return json.dumps(entry).encode() + b"\n"


def read(path: Path) -> Iterator[Entry]:
    """Yield the valid entries of a list one at a time. If any line was damaged, then raise one error for the file."""
    damaged, passed_over, first = 0, 0, ""
    for number, line in read_lines(path, _LARGEST, _LONGEST_LINE):
        try:
            entry = conform(parse(line, "a skipped batch", "schema", SCHEMA), Entry)
        except UnreadableFile as error:
            if line.strip():
                damaged, first = damaged + 1, first or f"line {number}: {error}"
            if (passed_over := passed_over + 1) > _MOST_PASSED_OVER:
                why = f"gave up after {_MOST_PASSED_OVER} damaged or blank lines"
                raise UnreadableFile("; ".join(filter(None, [first, why]))) from None
        else:
            yield entry
    if damaged:
        raise UnreadableFile(first + f"; {damaged} lines in all are damaged" * (damaged > 1))


class Tally:
    """A count of skipped batches by dataset record, which does not keep their lines."""

    def __init__(self) -> None:
        self._batches = 0
        self._counts: Counter[str] = Counter()
        self._details: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._unknown: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, entry: Entry) -> None:
        named = {name: record for record in entry["records"] if (name := text.name_of(record))}
        self._batches += 1
        self._counts.update(named.keys())
        for name, record in named.items():
            self._details[name][", ".join(filter(None, [entry["cause"], record["position"]]))] = None
        if not named:
            self._unknown[entry["cause"]].append(entry["global_step"])

    def summary(self, folder: Path) -> Iterator[str]:
        """Yield a line for each record, the most often skipped first. Batches with no known record go by cause."""
        batches, records = words.counted(self._batches, "skipped batch"), words.counted(len(self._counts), "record")
        yield f"{batches} in {folder}, with {records}:"
        for name, count in self._counts.most_common():
            yield f"  {count:>5}  {name}: {words.listing(list(self._details[name]), most=2)}"
        for cause, steps in self._unknown.items():
            yield f"  {len(steps):>5}  no record known: {cause}, at {words.numbered('step', steps)}"
