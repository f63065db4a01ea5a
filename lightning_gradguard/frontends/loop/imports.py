"""The import hook of `gradguard run`, which instruments the user's loops and reports imports of libraries."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from lightning_gradguard.frontends.loop.call_graph import CallGraph
from lightning_gradguard.frontends.loop.marking import compile_marked
from lightning_gradguard.support.ownership import is_users_module


class _MarkingLoader(SourceFileLoader):
    """Loads a file with its training loops instrumented. A file that has none is loaded as usual."""

    def __init__(self, name: str, path: str, graph: CallGraph) -> None:
        super().__init__(name, path)
        self._graph = graph

    def exec_module(self, module: ModuleType) -> None:
        code = self.get_code(self.name)  # which also keeps `__pycache__` as Python would
        module.__loader__ = SourceFileLoader(self.name, self.path)
        if module.__spec__ is not None:
            module.__spec__.loader = module.__loader__
        if lines := self._graph.training_loops(self.path):
            code = compile_marked(
                importlib.util.decode_source(self.get_data(self.path)), self.path, vars(module), lines
            )
        assert code is not None
        exec(code, vars(module))


class _NotifyingLoader:
    """A temporary wrapper of a module's loader, which calls an action once the module has run."""

    def __init__(self, spec: ModuleSpec, action: Callable[[ModuleType], None]) -> None:
        self._spec, self._action = spec, action
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)


class ImportHook:
    """A finder that wraps the other finders' loaders. Each of ``actions`` runs once its module is imported."""

    def __init__(self, actions: Mapping[str, Callable[[ModuleType], None]], graph: CallGraph) -> None:
        self._actions, self._graph = actions, graph

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name, action in self._actions.items():
            if name in sys.modules:
                action(sys.modules[name])

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else []
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next((spec for spec in specs if spec is not None), None)
        if spec is None or spec.loader is None:
            return spec
        if name in self._actions:
            spec.loader = _NotifyingLoader(spec, self._actions[name])  # type: ignore[assignment]
        elif type(spec.loader) is SourceFileLoader and spec.origin and is_users_module(name, spec.origin):
            spec.loader = _MarkingLoader(name, spec.origin, self._graph)
        return spec
