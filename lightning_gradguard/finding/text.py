"""Rendering a finding as plain text: what happened, where, when, why, and what to do."""

from __future__ import annotations

import dataclasses
import itertools
import os
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from lightning_gradguard.finding.fields import FindingFields, Record, Span
from lightning_gradguard.support import words

_THEME = {"error": "1;31", "warning": "1;33", "info": "1;36", "frame": "1;34", "help": "1;32", "headline": "1"}
_WIDTH = 110
_TAB = "    "
_MOST_RECORDS = 4
_LABELS = {"rate": "learning rate", "nodes": "graph", "drawn": "records", "extent": "share"}  # for keys of evidence


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    """Escape unprintable characters and expand tabs, so that names and source cannot move the cursor or add lines."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text.replace("\t", _TAB))


def short_path(path: str | Path) -> str:
    try:
        return str(Path(path).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def headline(finding: FindingFields) -> str:
    return printable(f"{finding.severity}[{finding.kind}]: {finding.summary}")


def location(span: Span) -> str:
    if span.cell is not None:
        return f"Cell {span.cell}, line {span.line}"
    return ":".join(str(part) for part in (short_path(span.file or "?"), span.line, span.column) if part is not None)


def facts(finding: FindingFields) -> Iterator[tuple[str, str]]:
    """Yield the label and text of each line that is shown below a finding's source, such as `when` and `note`."""
    for name, value in finding.evidence.items():
        text = value.get("text") if isinstance(value, dict) else value
        if isinstance(text, str) and name not in ("check", "reason", "field", "rows_are", "subject"):
            yield _LABELS.get(name, name), text
    origin = finding.origin
    if finding.samples and not finding.records and (origin is None or words.rows(finding.samples) not in origin.label):
        yield "batch", words.rows(finding.samples)
    if origin is not None and origin.module is not None:
        yield "module", origin.module + (f" ({origin.module_type})" if origin.module_type else "")
    if finding.parameters and finding.kind not in ("inplace_conflict", "nonfinite_state"):
        yield "affects", words.listing(finding.parameters, most=4)
    for span in finding.related:
        if span.role == "library":
            file = (span.file or "").rpartition(f"site-packages{os.sep}")[2]
            yield "inside", f"{file}:{span.line}, in {span.function}"
    yield "when", when(finding)
    yield from (("note", note) for note in finding.notes)
    if finding.weights:
        yield "state", finding.weights
    yield from (("record", line) for line in records(finding))


def records(finding: FindingFields) -> list[str]:
    """Return a line for each of a finding's first few records, and one line that sums up the rest."""
    unit = "graph" if finding.evidence.get("rows_are") == "graphs" else "row"
    shown = finding.records if len(finding.records) <= _MOST_RECORDS else finding.records[: _MOST_RECORDS - 1]
    lines = []
    for record in shown:
        place = [f"{unit} {record['row']} of the batch"] * (record["row"] is not None)
        lines.append(", ".join(filter(None, [name_of(record), *place, record["position"]])))
    rest = finding.records[len(shown) :]
    if rest and len({record["dataset"] for record in rest}) == 1 and rest[0]["dataset"] is not None:
        return [*lines, f"and {len(rest)} more, at {words.listing([record['index'] for record in rest], most=12)}"]
    return [*lines, f"and {len(rest)} more, which the report lists"] if rest else lines


def name_of(record: Record) -> str:
    """Return the expression that loads a record, followed by the field values that identify it."""
    way = [f"`{record['dataset']}[{record['index']}]`"] * (record["index"] is not None)
    return ", ".join([*way, *(f"`{name}={value!r}`" for name, value in record["fields"].items())])


def cause(finding: FindingFields) -> str:
    """Return a finding's kind with its source line or, failing that, its batch field."""
    origin = finding.origin
    if origin is not None and origin.file:
        return f"{finding.kind} at {location(dataclasses.replace(origin, column=None))}"
    return finding.kind + (f" in {finding.evidence['field']}" if "field" in finding.evidence else "")


def when(finding: FindingFields) -> str:
    parts = {"epoch": finding.epoch, "batch": finding.batch_idx, "global step": finding.global_step}
    text = ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None) or "before training"
    return text + (f", rank {finding.rank} of {finding.world_size} on {finding.host}" if finding.world_size > 1 else "")


def render(
    finding: FindingFields, path: str | Path | None = None, *, colour: bool = False, ends_with_help: bool = False
) -> str:
    """Return the full text of a finding. ``path`` is the report that the text points to.

    ``ends_with_help`` puts the advice last, for exceptions, of which a notebook or a job's mail may show only the end.
    """
    return _Renderer(finding, colour).render(path, ends_with_help)


class _Renderer:
    """Lays out one finding, with its source and underlines."""

    def __init__(self, finding: FindingFields, colour: bool) -> None:
        self._finding, self._colour = finding, colour
        spans = [span for span in (finding.origin, *finding.related) if span is not None and span.role != "library"]
        self._spans = [span for span in spans if span.line is not None or span is finding.origin]
        last = max(((span.source_start or 0) + len(span.source) for span in self._spans), default=0)
        self._margin = " " * max(2, len(str(last)))

    def render(self, path: str | Path | None, ends_with_help: bool) -> str:
        finding = self._finding
        tag, _, summary = headline(finding).partition(":")
        lines = [self._paint(tag, finding.severity) + self._paint(f":{summary}", "headline")]
        for file in dict.fromkeys(span.file for span in self._spans):
            lines += self._snippet([span for span in self._spans if span.file == file])
        pointers = [] if path is None else [f"report:  {printable(short_path(path))}"]
        pointers.append(f"explain: gradguard explain {printable(finding.kind)}")
        listed = [(printable(name), text) for name, text in facts(finding) if not (ends_with_help and name == "record")]
        width = min(max(len(name) for name, _ in listed), 12) + 1
        for name, text in listed:
            lead = f"{name + ':':{width}} "
            lines += _wrap(
                f"{self._margin} {self._paint('=', 'frame')} {lead}", len(self._margin) + 3 + len(lead), text
            )
        if ends_with_help:
            lines += ["", *pointers, *(f"record:  {printable(line)}" for line in records(finding))]
        lines += [""] * (not ends_with_help) + _wrap(self._paint("help", "help") + ": ", 6, finding.help)
        lines += [*self._diff(), *([] if ends_with_help else pointers)]
        return "\n".join(lines) + "\n"

    def _snippet(self, spans: Sequence[Span]) -> Iterator[str]:
        first = spans[0]
        place = location(first) if first.line is not None else f"`{first.op}`, with no line of yours on the stack"
        yield f"{self._margin}{self._paint('-->', 'frame')} {printable(place)}"
        source = {n: text for s in spans for n, text in enumerate(s.source, s.source_start or 0)}
        yield self._gutter("")
        marked = {n for s in spans for n, _ in enumerate(s.source, s.source_start or 0) if _covers(s, n)}
        shown = [n for n in sorted(source) if n in marked or source[n].strip() or {n - 1, n + 1} <= source.keys()]
        for previous, number in itertools.pairwise([None, *shown]):
            assert number is not None
            if previous is not None and number > previous + 1:
                yield self._paint("...", "frame")
            yield f"{self._gutter(number)} {printable(source[number])}".rstrip()
            for span in spans:
                if span.source and _covers(span, number):
                    yield from self._underline(span, number, source[number])
        for span in spans:
            if not span.source:
                where = f"line {span.line}, in `{span.function}` (no source)" if span.line else "here"
                op = f"`{span.op}`: " if span.op and span.op not in span.label else ""
                yield f"{self._gutter('')} {printable(f'{where}: {op}{span.label}')}"
        yield self._gutter("")

    def _underline(self, span: Span, number: int, text: str) -> Iterator[str]:
        indent = len(text) - len(text.lstrip())
        start = span.column - 1 if number == span.line and span.column else indent
        end = span.end_column - 1 if number == span.end_line and span.end_column else len(text)
        is_origin = span is self._finding.origin
        role = self._finding.severity if is_origin else "frame"
        offset, marks = _columns(text[:start]), ("^" if is_origin else "-") * max(1, _columns(text[start:end]))
        label = printable(span.label) if number == span.end_line else ""
        lead = f"{self._gutter('')} {' ' * offset}"
        if offset + len(marks) + len(label) < _WIDTH - len(self._margin) - 3:
            yield lead + self._paint(f"{marks} {label}".rstrip(), role)
        else:
            yield lead + self._paint(marks, role)
            lead = f"{self._gutter('')} {' ' * min(offset, _WIDTH)}"
            yield from (lead + self._paint(part, role) for part in textwrap.wrap(label, max(40, _WIDTH - offset - 5)))

    def _diff(self) -> Iterator[str]:
        origin, replacement = self._finding.origin, self._finding.replacement
        if replacement is not None and origin is not None and origin.line and origin.source_start:
            number = f"{origin.line:>{len(self._margin)}}"
            yield self._gutter("")
            yield self._paint(f"{number} - {printable(origin.source[origin.line - origin.source_start])}", "error")
            yield self._paint(f"{number} + {printable(replacement)}", "help")
            yield self._gutter("")

    def _gutter(self, number: int | str) -> str:
        return self._paint(f"{number:>{len(self._margin)}} |", "frame")

    def _paint(self, text: str, role: str) -> str:
        return f"\x1b[{_THEME.get(role, '0')}m{text}\x1b[0m" if self._colour else text


def _covers(span: Span, number: int) -> bool:
    return (span.line or 0) <= number <= (span.end_line or 0)


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in printable(text))


def _wrap(lead: str, indent: int, text: str) -> list[str]:
    """Wrap prose, but never inside backticks, so that code can be pasted."""
    parts = printable(text).split("`")
    glued = "`".join(part.replace(" ", "\0") if index % 2 else part for index, part in enumerate(parts))
    rows = textwrap.wrap(glued, _WIDTH - indent, break_long_words=False, break_on_hyphens=False) or [""]
    return [(" " * indent if index else lead) + row.replace("\0", " ") for index, row in enumerate(rows)]
