"""Advice that is worded one way for plain PyTorch and another for Lightning."""

from __future__ import annotations

import dataclasses
from typing import Self

from lightning_gradguard.finding import Finding


class Advice(str):
    """A finding's help or note. It is the text for plain PyTorch, and carries the one for a Lightning module.

    Joining it to another string loses the second wording, so each is written out as a whole sentence.
    """

    lightning: str

    def __new__(cls, text: str, lightning: str = "") -> Self:
        advice = super().__new__(cls, text)
        advice.lightning = lightning or text
        return advice


def worded(finding: Finding, *, for_lightning: bool) -> Finding:
    """Replace each `Advice` in a finding by the plain string for one front end."""

    def choose(text: str) -> str:
        return str(text.lightning if for_lightning and isinstance(text, Advice) else text)

    return dataclasses.replace(finding, help=choose(finding.help), notes=tuple(map(choose, finding.notes)))
