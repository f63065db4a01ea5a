"""Call stacks that are cheap to capture, and their conversion to source spans when a finding needs them."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from lightning_gradguard.finding import Span
from lightning_gradguard.monitor.module_index import ModuleIndex
from lightning_gradguard.source.functions import depth_of_application
from lightning_gradguard.source.text import Position, cell_of, compiled, text_of, was_edited
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.ownership import Ownership, in_package

_F = TypeVar("_F", bound=Callable[..., Any])

EDITED = "the file has been edited since it was imported, so this is the number that the line had then"

_CONTEXT_LINES = 1
_LONGEST_EXPRESSION = 6  # lines
# Lightning's loops call the step and every hook, so what lies beyond them is only `trainer.fit` and its callers.
_LOOPS = tuple(os.path.join(package, "loops", "") for package in (f"lightning{os.sep}pytorch", "pytorch_lightning"))
_OWN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_PLUMBING = ("overrides.py", "_ops.py", "_compile.py", "eval_frame.py", "_tensor.py", "_jit_internal.py")
# Neither is keyed by code objects, whose hash is computed afresh each time.
_boundaries: set[int] = set()
_is_loop_file: dict[str, bool] = {}


def boundary(function: _F) -> _F:
    """Mark a function as the point where captured stacks end: its frame and its callers are left out."""
    _boundaries.add(id(function.__code__))
    return function


class Frame(NamedTuple):
    """A code object, and the offset of the instruction that it was running."""

    code: CodeType
    offset: int

    @classmethod
    def at(cls, file: str, function: str, line: int) -> Frame | None:
        """Return a frame for the last call on a line of a file's source, or None if the source has no such call."""
        for code in compiled(text_of(file), file):
            for op in reversed(list(dis.get_instructions(code))) if code.co_name == function else ():
                if op.opname.startswith("CALL") and op.positions is not None and op.positions.lineno == line:
                    return cls(code, op.offset)
        return None

    @property
    def position(self) -> Position:
        return next(itertools.islice(self.code.co_positions(), max(self.offset, 0) // 2, None))


class Variables(NamedTuple):
    """What the names in a function stood for. A local tensor is left out, so that no activation is kept."""

    locals: Mapping[str, object] = {}
    globals: Mapping[str, object] = {}


def _variables_of(frame: FrameType) -> Variables:
    code = frame.f_code
    # Before Python 3.13, reading a function's variables writes them into the dict that `locals()` has returned.
    if not code.co_flags & inspect.CO_OPTIMIZED or not {"locals", "vars"}.isdisjoint(code.co_names):
        return Variables({}, frame.f_globals)
    own = frame.f_locals
    kept = {name: value for name, value in own.items() if not issubclass(type(value), Tensor)}
    if sys.version_info < (3, 13):
        own.clear()  # or it would keep this step's activations until the function returns
    return Variables(kept, frame.f_globals)


@dataclass(frozen=True)
class Stack:
    """A call stack, innermost frame first, with the `nn.Module` that some of its frames were running."""

    frames: tuple[Frame, ...] = ()
    modules: tuple[tuple[int, nn.Module], ...] = ()
    variables: Mapping[CodeType, Variables] = field(default_factory=dict, compare=False)  # see `with_variables`

    @classmethod
    def here(cls, *, modules: bool = False) -> Stack:
        """Capture the caller's stack, up to a Lightning loop or a `boundary`."""
        frames: list[Frame] = []
        running: list[tuple[int, nn.Module]] = []
        module_call = torch_private.module_call_code() if modules else None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            in_loop = _is_loop_file.get(code.co_filename)
            if in_loop is None:
                in_loop = _is_loop_file[code.co_filename] = any(folder in code.co_filename for folder in _LOOPS)
            if in_loop or id(code) in _boundaries:
                break
            if modules and len(running) < 4 and _runs_module(frame, module_call):
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module):
                    running.append((len(frames), owner))
            frames.append(tuple.__new__(Frame, (code, frame.f_lasti)))  # skips the Python frame of `Frame(...)`
            frame = frame.f_back
        return cls(tuple(frames), tuple(running))

    @classmethod
    def caller(cls) -> Stack:
        """Capture only the innermost frame that belongs neither to this package nor to Dynamo."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (
            frame.f_code.co_filename.startswith(_OWN) or "_dynamo" in frame.f_code.co_filename
        ):
            frame = frame.f_back
        return cls(() if frame is None else (Frame(frame.f_code, frame.f_lasti),))

    @classmethod
    def of_error(cls, error: BaseException, *, modules: bool = False) -> Stack:
        """Return the stack of an exception's traceback, from the `raise` to the handler."""
        entries: list[TracebackType] = []
        entry: TracebackType | None = error.__traceback__
        while entry is not None:
            entries.insert(0, entry)
            entry = entry.tb_next
        forwards = [
            (at, e.tb_frame) for at, e in enumerate(entries) if modules and e.tb_frame.f_code.co_name == "forward"
        ]
        owners = ((at, frame.f_locals.get("self")) for at, frame in forwards)
        running = tuple((at, owner) for at, owner in owners if isinstance(owner, nn.Module))
        return cls(tuple(Frame(entry.tb_frame.f_code, entry.tb_lasti) for entry in entries), running)

    def with_variables(self, ownership: Ownership) -> Stack:
        """Return this stack, which the caller has just captured, with the variables of the user's frames on it."""
        codes = {id(frame.code) for frame in self.frames if ownership.owns_file(frame.code.co_filename)}
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if id(frame.f_code) in codes]
        return dataclasses.replace(self, variables={frame.f_code: _variables_of(frame) for frame in reversed(frames)})

    def outside(self, depth: int) -> Stack:
        """Return the stack without its ``depth`` innermost frames."""
        modules = tuple((at - depth, module) for at, module in self.modules if at >= depth)
        return Stack(self.frames[depth:], modules, self.variables)

    def depth_of(self, matches: Callable[[CodeType], bool]) -> int | None:
        return next((depth for depth, frame in enumerate(self.frames) if matches(frame.code)), None)

    def function_call(self) -> Stack | None:
        """Return the stack at which the running custom autograd function was applied, or None outside of one."""
        depth = depth_of_application([frame.code for frame in self.frames])
        return None if depth is None else self.outside(depth)

    def user_frame(self, ownership: Ownership) -> Frame | None:
        return next((frame for frame in self.frames if ownership.owns_file(frame.code.co_filename)), None)


class SharedFrames:
    """Interns equal tuples of frames. A copy for every op would set off full garbage collections in a replay."""

    def __init__(self) -> None:
        self._chains: dict[tuple[tuple[int, int], ...], tuple[Frame, ...]] = {}

    def share(self, stack: Stack) -> Stack:
        key = tuple([(id(code), offset) for code, offset in stack.frames])
        return Stack(self._chains.setdefault(key, stack.frames), stack.modules)


def _runs_module(frame: FrameType, module_call: CodeType | None) -> bool:
    if frame.f_code is module_call:
        return True
    called_directly = frame.f_back is not None and frame.f_back.f_code is not module_call
    return frame.f_code.co_name == "forward" and called_directly


class Locator:
    """Converts captured stacks to the source spans that a finding shows."""

    def __init__(self, module_index: ModuleIndex, removal_of: Callable[[Iterable[Tensor]], Stack | None]) -> None:
        self.module_index, self.removal_of = module_index, removal_of

    def span(self, stack: Stack | None, label: str, *, op: str | None = None, role: str = "origin") -> Span | None:
        """Return a span for the innermost line of the user's code, naming the innermost running module."""
        if stack is None:
            return None
        frame = stack.user_frame(self.module_index.ownership)
        name, module = next(((n, m) for _, m in stack.modules if (n := self.module_index.name_of(m))), (None, None))
        if frame is None and module is None:
            return None
        place = Span() if frame is None else frame_span(frame)
        kind = None if module is None else type(module).__name__
        label = "; ".join(filter(None, (label, place.label)))
        return dataclasses.replace(place, op=op, module=name, module_type=kind, role=role, label=label)

    def related(self, stack: Stack | None, label: str, role: str, *, op: str | None = None) -> tuple[Span, ...]:
        span = self.span(stack, label, op=op, role=role)
        return () if span is None else (span,)

    def library(self, stack: Stack) -> tuple[Span, ...]:
        """Return a span for the innermost library frame that the user's line called, if any. Torch's own rank last."""
        owns = self.module_index.ownership.owns_file
        below = [
            frame
            for frame in itertools.takewhile(lambda frame: not owns(frame.code.co_filename), stack.frames)
            if not in_package(frame.code.co_filename, "lightning_gradguard", "lightning", "pytorch_lightning")
            and not frame.code.co_filename.endswith(_PLUMBING)
        ]
        below.sort(key=lambda frame: in_package(frame.code.co_filename, "torch"))
        return (dataclasses.replace(frame_span(below[0]), role="library"),) if below else ()


def frame_span(frame: Frame) -> Span:
    if was_edited(frame.code, *frame.position[:2]):
        return Span(file=frame.code.co_filename, line=frame.position[0], function=frame.code.co_name, label=EDITED)
    return source_span(frame.code.co_filename, frame.code.co_name, *frame.position)


def source_span(
    file: str, function: str, line: int | None, end_line: int | None, column: int | None, end_column: int | None
) -> Span:
    """Return a span with its source lines. The columns are byte offsets, and are stored as characters from 1."""
    lines = linecache.getlines(file)
    if line is None or end_line is None or end_line > len(lines):
        return Span(file=file, line=line, function=function, cell=cell_of(file))
    if end_line - line >= _LONGEST_EXPRESSION:
        end_line, end_column = line, len(lines[line - 1].rstrip().encode())
    start = max(1, line - _CONTEXT_LINES)
    source = tuple(text.rstrip("\r\n") for text in lines[start - 1 : end_line + _CONTEXT_LINES])

    def character(number: int, offset: int | None) -> int | None:
        return None if offset is None else len(lines[number - 1].encode()[:offset].decode(errors="ignore")) + 1

    return Span(
        file=file,
        line=line,
        function=function,
        column=character(line, column),
        end_line=end_line,
        end_column=character(end_line, end_column),
        source=source,
        source_start=start,
        cell=cell_of(file),
    )
