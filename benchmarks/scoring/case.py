"""A case file, split into the program and its answers."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CASE_FILES = {path.stem: path for path in sorted((Path(__file__).parents[1] / "cases").glob("*.py"))}

_MARKER = re.compile(r"\s*# <- (origin|related)\b.*")


@dataclass(frozen=True)
class Case:
    name: str
    program: str  # without the answers, but with every line in its place
    expect: dict[str, Any]
    origin_lines: frozenset[int]
    related_lines: frozenset[int]

    @property
    def ranks(self) -> int:
        return int(self.expect.get("ranks", 1))

    @property
    def timeout(self) -> float:
        return float(self.expect.get("timeout", 60))

    def breaks_on(self, device: str) -> bool:
        return self.expect["kind"] is not None and self.expect.get("breaks_on", device) == device

    def accepted(self, key: str) -> list[Any]:
        answer = self.expect[key]
        return answer if isinstance(answer, list) else [answer]


def load(name: str) -> Case:
    text = CASE_FILES[name].read_text(encoding="utf-8")
    tree, lines = ast.parse(text), dict(enumerate(text.splitlines(), 1))
    answers = next(node for node in tree.body if isinstance(node, ast.Assign) and _assigns_expect(node))
    program = ["" if number in _lines_of(answers) else _MARKER.sub("", line) for number, line in lines.items()]
    origin, related = (_marked_lines(tree, lines, role) for role in ("origin", "related"))
    return Case(name, "\n".join(program) + "\n", ast.literal_eval(answers.value), origin, related)


def _assigns_expect(node: ast.Assign) -> bool:
    return ast.unparse(node.targets[0]) == "EXPECT"


def _lines_of(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _marked_lines(tree: ast.Module, lines: dict[int, str], role: str) -> frozenset[int]:
    """A mark on any line of a simple statement covers all of its lines."""
    marked = {number for number, line in lines.items() if (mark := _MARKER.search(line)) and mark[1] == role}
    statements = [
        _lines_of(node) for node in ast.walk(tree) if isinstance(node, ast.stmt) and not hasattr(node, "body")
    ]
    return frozenset(marked).union(*(statement for statement in statements if marked.intersection(statement)))
