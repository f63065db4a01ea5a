"""Temporary replacement of attributes and methods, which can be undone in any order."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch.compiler import is_dynamo_compiling

from lightning_gradguard.support.torch_private import transparent

_ABSENT = object()
_STAND_IN = "gradguard_stand_in"


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _StandIn:
    """A replacement for an attribute, which forwards everything to the original once its patch is undone."""

    def __init__(self, owner: object, name: str) -> None:
        self.__wrapped__ = getattr(owner, name)
        self.shadowed = vars(owner).get(name, _ABSENT)
        self.removed = False


class _Wrapper(functools.partial[Any], _StandIn):
    """A replacement for a method. A copy or pickle of its owner gets the plain method, and does not need the guard.

    It is a `partial`, so that a call of it costs no Python frame.
    """

    patches: Patches
    owner: object
    name: str
    target: Callable[..., Any]

    @classmethod
    def around(cls, around: Callable[..., Any], patches: Patches, owner: object, name: str) -> _Wrapper:
        wrapper = cls.__new__(cls, do_nothing)  # given the target, it would take a `partial` apart
        _StandIn.__init__(wrapper, owner, name)
        wrapper.patches, wrapper.owner, wrapper.name, wrapper.target = patches, owner, name, around
        wrapper.retarget()
        return wrapper

    def retarget(self) -> None:
        """Update what the `partial` calls, after a change of ``__wrapped__`` or ``removed``."""
        call = (self.__wrapped__, ()) if self.removed else (self.target, (self.__wrapped__,))
        self.__setstate__((*call, {}, vars(self)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)


class _PerThread(_StandIn):
    """A replacement that only the thread which made it sees. All other threads get the original."""

    def __init__(self, owner: object, name: str, value: Any) -> None:
        super().__init__(owner, name)
        self.value, self.thread = value, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        is_ours = not self.removed and threading.get_ident() == self.thread
        return getattr(self.value if is_ours else self.__wrapped__, name)

    def as_function(self) -> Callable[..., Any]:
        """Return this as a plain function, which binds as a method does and which Dynamo traces as the original."""
        original = self.__wrapped__

        @functools.wraps(original, updated=())
        @transparent
        def function(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self.removed or threading.get_ident() != self.thread:
                return original(*args, **kwargs)
            return self.value(*args, **kwargs)

        vars(function)[_STAND_IN] = self
        return function


@transparent
def is_wrapped(owner: object, name: str) -> bool:
    """Return whether the outermost layer of ``owner.name`` is an active wrapper of the guard's."""
    wrapper = vars(owner).get(name)
    return type(wrapper) is _Wrapper and not wrapper.removed


def _wrappers_of(owner: object, name: str) -> Iterator[_Wrapper]:
    wrapper = vars(owner).get(name)
    while type(wrapper) is _Wrapper:
        yield wrapper
        wrapper = wrapper.__wrapped__


def _stand_in_of(value: object) -> _StandIn | None:
    found = vars(value).get(_STAND_IN) if inspect.isfunction(value) else value
    return found if isinstance(found, _StandIn) else None


class Patches:
    """A set of patches that are undone together, newest first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)

        def store(item: object) -> None:
            if inspect.isclass(owner):
                setattr(owner, name, item)
            else:
                vars(owner)[name] = item  # past `nn.Module.__setattr__`

        def undo() -> None:
            if (own := _stand_in_of(value)) is not None:
                own.removed = True
            if isinstance(value, _Wrapper):
                value.retarget()
            if vars(owner).get(name) is not value:  # someone has patched over ours, and theirs must stay
                for above in _wrappers_of(owner, name):
                    if above.__wrapped__ is value and isinstance(value, _Wrapper):
                        above.__wrapped__, above.shadowed = value.__wrapped__, value.shadowed
                        above.retarget()
                return
            original = before if own is None else own.shadowed
            while (below := _stand_in_of(original)) and below.removed:  # it came off while ours lay over it
                original = below.shadowed
            if original is _ABSENT:
                delattr(owner, name)
            else:
                store(original)

        store(value)
        self._undo.append(undo)

    def set_for_thread(self, owner: object, name: str, value: object) -> None:
        """Replace an attribute for the calling thread only. Other threads go on with the original."""
        stand_in = _PerThread(owner, name, value)
        self.set(owner, name, stand_in.as_function() if callable(value) else stand_in)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Route calls of ``owner.name`` to ``around(original, *args, **kwargs)``."""
        self.set(owner, name, _Wrapper.around(around, self, owner, name))

    def wraps(self, owner: object, name: str) -> bool:
        """Return whether one of these patches wraps ``owner.name``, with only the guard's wrappers over it."""
        wrapper = vars(owner).get(name)
        while type(wrapper) is _Wrapper and (wrapper.patches is not self or wrapper.removed):
            wrapper = wrapper.__wrapped__
        return type(wrapper) is _Wrapper

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        """Undo every patch, even if one of them raises."""
        while self._undo:
            try:
                self._undo.pop()()
            except BaseException:
                self.undo()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
