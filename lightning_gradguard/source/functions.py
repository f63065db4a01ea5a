"""Recognising the frames of custom autograd functions. Since torch 2.14, `apply` has no frame of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType

from torch.autograd import Function

_APPLY_FILE = inspect.getfile(Function)


def _subclasses(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@functools.cache
def _known_code() -> tuple[dict[int, CodeType], dict[int, CodeType]]:
    """Return two tables by id: the code of every `forward` and `setup_context`, and the code of their decorators."""
    bodies, decorators = dict[int, CodeType](), dict[int, CodeType]()
    for method in (vars(cls).get(name) for cls in _subclasses(Function) for name in ("forward", "setup_context")):
        layers: list[object] = []
        body = inspect.unwrap(method, stop=layers.append) if callable(method) else None
        for function, table in ((body, bodies), *((layer, decorators) for layer in layers)):
            if inspect.isfunction(function):
                table[id(function.__code__)] = function.__code__
    return bodies, decorators


def forget_known_functions() -> None:
    """Clear the cache of autograd functions. Call it before each trace, since new classes may have been defined."""
    _known_code.cache_clear()


def depth_of_application(codes: Sequence[CodeType]) -> int | None:
    """Return the index of the frame that applied the innermost running custom function. ``codes`` go outwards."""
    bodies, decorators = _known_code()
    body = next((depth for depth, code in enumerate(codes) if id(code) in bodies), None)
    if body is None:
        return None
    callers = range(body + 1, len(codes))
    return next(
        (at for at in callers if id(codes[at]) not in decorators and codes[at].co_filename != _APPLY_FILE), None
    )
