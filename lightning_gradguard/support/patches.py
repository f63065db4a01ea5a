"""Attributes that are shadowed for a while and then put back."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any, Self

from lightning_gradguard.support.torch_private import transparent

_ABSENT = object()


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _StandIn:
    """Takes an attribute's place, and passes everything on to it once its patch has come off."""

    def __init__(self, owner: object, name: str) -> None:
        self.__wrapped__ = getattr(owner, name)
        self.shadowed = vars(owner).get(name, _ABSENT)
        self.removed = False


class _Wrapper(_StandIn):
    """Stands in for a method. A copy or pickle of its owner gets the plain method, and needs nothing of ours."""

    def __init__(self, patches: Patches, owner: object, name: str, around: Callable[..., Any]) -> None:
        super().__init__(owner, name)
        self.patches, self.owner, self.name, self.around = patches, owner, name, around

    @transparent
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.removed or not self.patches.active:
            return self.__wrapped__(*args, **kwargs)
        return self.around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)


class _PerThread(_StandIn):
    """One function or object for the thread that made it, and the original for all others."""

    def __init__(self, owner: object, name: str, value: Any) -> None:
        super().__init__(owner, name)
        self.value, self.thread = value, threading.get_ident()

    def chosen(self) -> Any:
        return self.value if not self.removed and threading.get_ident() == self.thread else self.__wrapped__

    @transparent
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.chosen()(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        chosen = self.value if not self.removed and threading.get_ident() == self.thread else self.__wrapped__
        return chosen if instance is None else chosen.__get__(instance, owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.chosen(), name)


class Patches:
    """A set of patches that come off together, newest first."""

    def __init__(self) -> None:
        self.active = True  # while False, wrappers pass every call straight on
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)

        def store(item: object) -> None:
            if inspect.isclass(owner):
                setattr(owner, name, item)
            else:
                vars(owner)[name] = item  # past `nn.Module.__setattr__`

        def undo() -> None:
            if isinstance(value, _StandIn):
                value.removed = True
            if vars(owner).get(name) is not value:
                return  # someone has patched over ours, and theirs must stay
            original = before
            while isinstance(original, _StandIn) and original.removed:  # it came off while ours lay over it
                original = original.shadowed
            if original is _ABSENT:
                delattr(owner, name)
            else:
                store(original)

        store(value)
        self._undo.append(undo)

    def set_for_thread(self, owner: object, name: str, value: object) -> None:
        """Like `set`, for something that the whole process shares: other threads go on with the original."""
        self.set(owner, name, _PerThread(owner, name, value))

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Route calls of ``owner.name`` to ``around(original, *args, **kwargs)``."""
        self.set(owner, name, _Wrapper(self, owner, name, around))

    def wraps(self, owner: object, name: str) -> bool:
        """Whether the outermost wrapper of ``owner.name`` is still one of these."""
        outermost = vars(owner).get(name)
        return type(outermost) is _Wrapper and outermost.patches is self and not outermost.removed

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
