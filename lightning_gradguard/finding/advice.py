"""Advice that is worded one way for plain PyTorch and another for Lightning."""

from __future__ import annotations

import dataclasses
import re
from typing import Self

from lightning_gradguard.finding import Finding

_OPTION = re.compile(r'`(\w+)="?(\w+)"?`')


class Advice(str):
    """The text of a help or note for plain PyTorch, with the wording for Lightning in ``lightning``.

    Joining it to another string loses the Lightning wording, so each wording is written out as a whole sentence.
    """

    lightning: str

    def __new__(cls, text: str, lightning: str = "") -> Self:
        advice = super().__new__(cls, text)
        advice.lightning = lightning or text
        return advice


def without_settled(finding: Finding, options: object) -> Finding:
    """Return the finding without the clauses of its help that only advise options which are set that way already."""

    def is_settled(clause: str) -> bool:
        advised = _OPTION.findall(clause)
        return bool(advised) and all(str(getattr(options, name, None)) == value for name, value in advised)

    clauses = [clause for clause in finding.help.split("; ") if not is_settled(clause)]
    return dataclasses.replace(finding, help="; ".join(clauses) or finding.help)


def worded(finding: Finding, *, for_lightning: bool) -> Finding:
    """Return the finding with each `Advice` replaced by its wording for Lightning or for plain PyTorch."""

    def choose(text: str) -> str:
        return str(text.lightning if for_lightning and isinstance(text, Advice) else text)

    return dataclasses.replace(finding, help=choose(finding.help), notes=tuple(map(choose, finding.notes)))
