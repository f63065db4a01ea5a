"""Attributes that are shadowed for a while and then put back."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Self

from lightning_gradguard.support.torch_private import transparent

_ABSENT = object()


class _Wrapper:
    """Stands in for a method. A copy or pickle of its owner gets the plain method, and needs nothing of ours."""

    def __init__(self, patches: Patches, owner: object, name: str, around: Callable[..., Any]) -> None:
        self.patches, self.owner, self.name, self.around = patches, owner, name, around
        self.__wrapped__ = getattr(owner, name)

    @transparent
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.patches.active:
            return self.__wrapped__(*args, **kwargs)
        return self.around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, self.name)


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
            if vars(owner).get(name) is not value:
                return  # someone has patched over ours, and theirs must stay
            if before is _ABSENT:
                delattr(owner, name)
            else:
                store(before)

        store(value)
        self._undo.append(undo)

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Route calls of ``owner.name`` to ``around(original, *args, **kwargs)``."""
        self.set(owner, name, _Wrapper(self, owner, name, around))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
