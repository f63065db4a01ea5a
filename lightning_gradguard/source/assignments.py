"""Finding which attributes the user's classes change during training, from their bytecode."""

from __future__ import annotations

import dis
import inspect
import itertools
import math
from collections.abc import Iterable
from types import CodeType

from lightning_gradguard.source.program import builders_among
from lightning_gradguard.support.ownership import Ownership

MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "pop", "popleft", "clear", "setdefault"}


class Assignments:
    """The names that the user's classes use, assign or mutate, outside the methods that build the model."""

    def __init__(self, owners: Iterable[object], ownership: Ownership) -> None:
        self.assigned: set[str] = set()
        self.mutated: set[str] = set()  # on a line that changes a container
        self.used: set[str] = set()
        # The names in each function that spells out NaN, or infinity.
        self.beside: dict[str, set[str]] = {"nan": set(), "inf": set()}
        self._sets_flag = False
        methods: list[tuple[str, CodeType]] = []
        for cls in {base for owner in owners for base in type(owner).__mro__ if ownership.owns_type(base)}:
            for name, member in vars(cls).items():
                function = member.fset if isinstance(member, property) else getattr(member, "__func__", member)
                if inspect.isfunction(function):
                    methods.append((name, getattr(inspect.unwrap(function), "__code__", function.__code__)))
        builders = builders_among(methods)
        for name, code in methods:
            if name not in builders:
                self._read(code)

    def _read(self, code: CodeType) -> None:
        self.used.update(code.co_names)
        for word in filter(None, map(_nonfinite_word, (*code.co_names, *code.co_consts))):
            self.beside[word].update(code.co_names)
        for _, group in itertools.groupby(dis.get_instructions(code), lambda op: op.positions and op.positions.lineno):
            line = list(group)
            names = {op.argval for op in line if isinstance(op.argval, str)}
            self.assigned.update(
                names if "setattr" in names else (op.argval for op in line if op.opname == "STORE_ATTR")
            )
            if names & MUTATORS or any(op.opname in ("STORE_SUBSCR", "STORE_SLICE") for op in line):
                self.mutated |= names
            # With no argument it is nearly always called on an activation, and not to unfreeze a layer.
            pairs = itertools.pairwise(line)
            self._sets_flag |= any(op.argval == "requires_grad_" and "CALL" not in then.opname for op, then in pairs)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._read(inner)

    @property
    def freezes(self) -> bool:
        """Whether the classes may change a parameter's `requires_grad` during training."""
        return "requires_grad" in self.assigned or self._sets_flag or bool({"freeze", "unfreeze"} & self.used)

    @property
    def switches_modes(self) -> bool:
        """Whether the classes may switch a module between train and eval mode during training."""
        return self.freezes or bool({"train", "eval"} & self.used)


def _nonfinite_word(value: object) -> str | None:
    text = str(value) if isinstance(value, float) and not math.isfinite(value) else value
    word = text.lower().lstrip("+-") if isinstance(text, str) else None
    return word if word in ("nan", "inf") else None
