"""Running a block again with the variables that it began with, and putting the program's own back afterwards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType
from typing import Any, NoReturn

from lightning_gradguard.frontends.loop import tape
from lightning_gradguard.frontends.loop.block import Block
from lightning_gradguard.frontends.loop.call import Call, Taped
from lightning_gradguard.replay import containment
from lightning_gradguard.replay.object_snapshot import ObjectSnapshot, cell_slot, holders_of
from lightning_gradguard.replay.reachable import is_stream
from lightning_gradguard.source.text import codes_in


class Withheld:
    """A replacement for an iterator that a replay must not advance. Drawing from it ends the replay."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> Withheld:
        return self

    def __next__(self) -> NoReturn:
        containment.end_replay(f"draws from the iterator `{self._name}`")


def with_streams_withheld(variables: dict[str, Any], block: Block | None) -> dict[str, Any]:
    """Return the variables, with a `Withheld` for each iterator on which the block calls no method."""
    with_methods = block.with_methods if block else ()
    return {
        name: Withheld(name) if is_stream(value) and name not in with_methods else value
        for name, value in variables.items()
    }


def run_block(
    call: Call, variables: dict[str, Any], functions: Iterable[FunctionType], written: dict[str, Any]
) -> None:
    """Run a block again, and store what it assigns in ``written``. ``functions`` may share variables with it."""
    block, namespace = call.block, call.globals
    assert block is not None
    cells = _cells(block, functions)
    names = [name for name in (*variables, *block.writes, "_gradguard_once") if name not in block.locals]
    saved_globals = {name: namespace[name] for name in names if name in namespace}
    saved_cells = ObjectSnapshot(holders_of(map(cell_slot, cells.values())))
    handler = tape.set_handler(_Player(call.tape, variables))
    try:
        for name, value in variables.items():
            if name in cells:
                cells[name].cell_contents = value
            elif name not in block.locals and name.isidentifier():
                namespace[name] = value
        if block.in_function:
            code = block.compiled
            function = FunctionType(code, namespace, closure=tuple(cells[name] for name in code.co_freevars))
            function(*([variables[block.first_argument]] if block.first_argument else []))
        else:
            exec(block.compiled, namespace)
    finally:
        tape.set_handler(handler)
        for name in block.writes:
            with contextlib.suppress(KeyError, ValueError):  # it was not assigned
                written[name] = cells[name].cell_contents if name in cells else namespace[name]
        saved_cells.restore()
        for name in set(names) - saved_globals.keys():
            namespace.pop(name, None)
        namespace.update(saved_globals)


def _cells(block: Block, functions: Iterable[FunctionType]) -> dict[str, CellType]:
    """Return a cell for each of the block's locals: a new one, unless the frame shares that cell with a closure."""
    cells = {name: CellType() for name in block.locals}
    inner = {id(code) for code in codes_in(block.code)}
    for function in functions:
        if id(function.__code__) in inner:
            own = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            cells.update((name, cell) for name, cell in own if name in cells)
    return cells


class _Player:
    """Answers each call of `next` in a replay with the result that the live step got."""

    def __init__(self, entries: list[Taped], values: dict[str, Any]) -> None:
        self._entries: Iterator[Taped] = iter(entries)
        self._values = values

    def __call__(self, *args: Any) -> Any:
        entry = next(self._entries, None)
        if entry is None:
            containment.end_replay("calls `next` more often than it did when it was live")
        if entry.rng_state is not None:
            entry.rng_state.restore()
        if entry.error is not None:
            raise entry.error
        return next(*args) if entry.name is None else self._values[entry.name]
