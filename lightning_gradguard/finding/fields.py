"""The data classes of a finding. They are separate from `Finding` to avoid an import cycle with the renderer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from lightning_gradguard.kinds import Severity

SCHEMA = 1

Certainty = Literal["observed", "reproduced", "suspected", "unlocated"]


@dataclass(frozen=True)
class Span:
    """A place in the source. It carries its own text, so that a finding can be read on another machine."""

    file: str | None = None
    line: int | None = None
    function: str | None = None
    op: str | None = None
    module: str | None = None
    role: str = "origin"
    label: str = ""
    module_type: str | None = None
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    source: tuple[str, ...] = ()
    source_start: int | None = None
    cell: str | None = None  # such as `In[3]`, if the file is a notebook's cell


class Record(TypedDict):
    """A batch row that a finding names, and its origin ``dataset[index]``. ``dataset`` is a path from the Trainer."""

    row: int | None
    index: int | None
    dataset: str | None
    fields: dict[str, str | int]
    position: str | None


@dataclass(frozen=True)
class FindingFields:
    """The fields of a `Finding`, which are those of ``finding.json``. docs/formats.md describes them."""

    kind: str
    severity: Severity
    summary: str
    help: str
    certainty: Certainty
    rank: int = 0
    world_size: int = 1
    host: str = ""
    epoch: int | None = None
    batch_idx: int | None = None
    global_step: int | None = None
    origin: Span | None = None
    related: tuple[Span, ...] = ()
    optimizer: int | None = None
    parameters: tuple[str, ...] = ()
    samples: tuple[int, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    replacement: str | None = None
    weights: str = ""
    schema: int = SCHEMA
    records: tuple[Record, ...] = ()
