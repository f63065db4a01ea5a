"""The list of skipped batches: one line of JSON for each, and their sum by record."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.report import text
from lightning_gradguard.serialization import UnreadableFile, is_record
from lightning_gradguard.support import words

FILE_NAME, PATTERN = "skipped.jsonl", "skipped*.jsonl"
SCHEMA = 1
Entry = dict[str, Any]

_FIELDS = {"schema": int, "global_step": int, "rank": int, "cause": str, "records": list}


def line_for(finding: Finding) -> bytes:
    when = {name: getattr(finding, name) for name in ("epoch", "batch_idx", "global_step", "rank", "kind")}
    entry = {"schema": SCHEMA, **when, "cause": text.cause(finding), "records": finding.records}
    return json.dumps(entry).encode() + b"\n"


def parse(line: bytes) -> Entry:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        raise UnreadableFile("it is truncated or not JSON") from None
    is_whole = isinstance(entry, dict) and all(isinstance(entry.get(key), kind) for key, kind in _FIELDS.items())
    if not is_whole or not all(map(is_record, entry["records"])):
        raise UnreadableFile("a field is missing or has the wrong type")
    if entry["schema"] > SCHEMA:
        raise UnreadableFile(f"its schema is {entry['schema']} and this release reads up to {SCHEMA}")
    return dict(entry)


def summary(entries: Sequence[Entry], folder: Path) -> Iterator[str]:
    """One line for each record, the most often skipped first. Batches with no known record are listed by cause."""
    counts: Counter[str] = Counter()
    details: defaultdict[str, dict[str, None]] = defaultdict(dict)
    unknown: defaultdict[str, list[int]] = defaultdict(list)
    for entry in entries:
        named = {text.name_of(record): record for record in entry["records"] if text.name_of(record)}
        counts.update(named.keys())
        for name, record in named.items():
            details[name][", ".join(filter(None, [entry["cause"], record["position"]]))] = None
        if not named:
            unknown[entry["cause"]].append(entry["global_step"])
    yield f"{words.counted(len(entries), 'skipped batch')} in {folder}, with {words.counted(len(counts), 'record')}:"
    for name, count in counts.most_common():
        yield f"  {count:>5}  {name}: {words.listing(list(details[name]), most=2)}"
    for cause, steps in unknown.items():
        yield f"  {len(steps):>5}  no record known: {cause}, at {words.numbered('step', steps)}"
