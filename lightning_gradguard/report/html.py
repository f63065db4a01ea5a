"""Findings as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from lightning_gradguard.finding import Finding, Span, text
from lightning_gradguard.report import plots


def render(findings: Sequence[Finding]) -> str:
    return _template().render(sections=list(map(_section, findings)), plots=plots)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.filters["backticked"] = lambda prose: re.split("`([^`]*)`", str(prose))
    return environment.get_template("report.html.jinja")


def _section(finding: Finding) -> dict[str, Any]:
    spans = [span for span in (finding.origin, *finding.related) if span is not None and span.role != "library"]
    history = plots.history_plots(finding.evidence.get("history"))
    events = {mark.event for plot in history for mark in plot.marks}
    return {
        "finding": finding,
        "when": text.when(finding),
        "snippets": [(span, text.location(span), list(_source_lines(span))) for span in spans],
        "facts": list(text.facts(finding)),
        "path": [hop | {"file": text.short_path(hop["file"])} for hop in finding.evidence.get("path") or ()],
        "history": history,
        "events": [event for event in plots.EVENTS if event in events],
        "heat_map": plots.heat_map(finding.evidence.get("module_norms")),
    }


def _source_lines(span: Span) -> Iterator[tuple[int, str, str, str]]:
    """Yield each source line's number, and its text before, inside and after the span."""
    for number, line in enumerate(span.source, span.source_start or 0):
        if (span.line or 0) <= number <= (span.end_line or 0):
            start = span.column - 1 if number == span.line and span.column else len(line) - len(line.lstrip())
            end = span.end_column - 1 if number == span.end_line and span.end_column else len(line)
            yield number, line[:start], line[start:end], line[end:]
        else:
            yield number, line, "", ""
