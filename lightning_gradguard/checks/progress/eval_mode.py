"""`eval_mode_training`: dropout or normalization was put into eval mode by accident, and stays there."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import nn

from lightning_gradguard.checks.wording import with_ignore_note, with_statement
from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check, Findings
from lightning_gradguard.core.follower import Follower
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.trace.modes import Switch, depends_on_mode
from lightning_gradguard.trace.program import calls_after, is_call_of
from lightning_gradguard.trace.stack import Frame

KIND = "eval_mode_training"

_LASTING = 10  # updates
_EVALUATES = re.compile(r"no_grad|evaluat|validat|predict|generate|infer|accuracy|argmax|trace|export|onnx")
_READS = frozenset({"item", "log", "log_dict", "numpy", "cpu"})
_RUNS_NOTHING = _READS | {"eval", "info", "apply", "modules", "parameters", "requires_grad_", *dir(builtins)}
_ON_PURPOSE = ("freeze", "frozen", "unfreeze")


class EvalModeCheck(Check):
    """Judges each switch that has lasted by what its caller was for, and by whether the layers are meant to train."""

    name = "the check of the layers' modes"
    due = False

    def __init__(self, adapter: Adapter, replayer: Replayer, follower: Follower) -> None:
        self._switches, self._replayer, self._follower = adapter.mode_switches, replayer, follower
        self._index = adapter.module_index
        self._ages: dict[nn.Module, tuple[Switch, int]] = {}  # in updates
        self._trained: set[int] = set()
        self._at_start: list[nn.Module] | None = None

    def begin_step(self, step: Step) -> None:
        if self._at_start is None:
            layers = [module for _, module in self._index.modules if depends_on_mode(module)]
            self._at_start = [layer for layer in layers if not layer.training and layer not in self._switches.switched]
            if not layers or self._follower.meets_compiled_code():  # Dynamo would trace the listener
                self._switches.remove()

    def review_history(self, entries: Sequence[Entry]) -> Findings:
        if not (self._switches.switched or self._at_start) or not entries:
            return None
        self._trained = {id(parameter) for entry in entries[-4:] for parameter in entry.parameters}
        before, self._ages, lasting = self._ages, {}, defaultdict[int, list[nn.Module]](list)
        for layer, switch in list(self._switches.switched.items()):
            if layer.training or self._index.name_of(layer) is None:  # a framework sets the flag back directly
                del self._switches.switched[layer]
                continue
            age = before[layer][1] + len(entries) if before.get(layer, (None,))[0] is switch else 0
            self._ages[layer] = switch, age
            lasting[id(switch)] += [layer] * (age >= _LASTING)
        return self._judge([layers for layers in lasting.values() if layers])

    def _judge(self, groups: list[list[nn.Module]]) -> Iterator[Finding]:
        at_start, self._at_start = self._at_start or [], []
        if shared := [layer for layer in at_start if not layer.training and self._is_shared(layer)]:
            calls = self._replayer.program().statements(_is_eval_call, builders=True)
            yield with_statement(self._finding(shared, _SHARED, is_sure=True), calls, "this switches them")
        for layers in groups:
            switch = self._ages[layers[0]][0]
            for layer in layers:
                del self._switches.switched[layer]
            if (finding := self._verdict(switch, layers)) is not None:
                origin = self._replayer.locator.span(switch.stack, "this switches them, and nothing switches them back")
                yield dataclasses.replace(finding, origin=origin)

    def _verdict(self, switch: Switch, layers: list[nn.Module]) -> Finding | None:
        module, owns = switch.module(), self._index.ownership.owns_file
        if shared := [layer for layer in layers if self._is_shared(layer)]:
            return self._finding(shared, _SHARED, is_sure=True)
        frames = [frame for frame in switch.stack.frames if owns(frame.code.co_filename)]
        codes = [frame.code for frame in frames]
        is_aimed = module is None or module in layers or not codes or any(code.co_name == "train" for code in codes[:1])
        if is_aimed or not self._trains(module) or any(word in code.co_name for code in codes for word in _ON_PURPOSE):
            return None
        help = "call `train()` on it once the evaluation is done, best in a `finally` block"
        return self._finding(
            layers, help, is_sure=switch.without_grad or _evaluates(frames, self._replayer.host.automatic)
        )

    def _trains(self, module: nn.Module | None) -> bool:
        groups = [group for optimizer in self._replayer.host.optimizers for group in optimizer.param_groups]
        moving = {id(p) for group in groups if group.get("lr") != 0 for p in group["params"]} & self._trained
        return module is not None and any(id(parameter) in moving for parameter in module.parameters())

    def _is_shared(self, layer: nn.Module) -> bool:
        """Whether it trains as a part of one network, and was switched as a part of another."""
        named = list(self._index.module.named_modules(remove_duplicate=False))
        paths, modules = [name.split(".") for name, module in named if module is layer], dict(named)
        chains = [[modules[".".join(path[:depth])] for depth in range(1, len(path))] for path in paths]
        common = [module for module in chains[0] if all(module in chain for chain in chains)] if chains else []
        parents = [[module for module in chain if module not in common] for chain in chains]
        is_switched_with_one = any(chain and not chain[0].training for chain in parents)
        is_trained_with_one = any(not chain or chain[0].training for chain in parents)
        if not (is_switched_with_one and is_trained_with_one):
            return False
        if common or next(layer.parameters(), None) is not None:
            return self._trains(common[0] if common else layer)
        return any(self._trains(chain[0]) for chain in parents if chain and chain[0].training)

    def _finding(self, layers: list[nn.Module], help: str, *, is_sure: bool) -> Finding:
        kinds = words.listing(sorted({type(layer).__name__ for layer in layers}))
        finding = Finding(
            KIND,
            "warning" if is_sure else "info",
            f"training goes on with {words.counted(len(layers), 'layer')} in eval mode",
            help,
            "observed",
            parameters=tuple(self._index.name_of(layer) or "" for layer in layers),
            evidence={"layers": f"{kinds}, which drop nothing and update no statistics there"},
        )
        return with_ignore_note(finding)


_SHARED = "these layers belong to two networks: give the one that is kept in eval mode a `copy.deepcopy` of them"


def _is_eval_call(node: ast.AST) -> bool:
    return is_call_of(node, "eval", "freeze")


def _evaluates(frames: list[Frame], automatic: bool) -> bool:
    """Whether the function that switched goes on to measure something. A step that trains so may log, too."""
    frame = frames[0]
    if frame.code.co_name == "forward" or any(
        outer.code.co_name == "training_step" for outer in frames[: 1 if automatic else None]
    ):
        return any(map(_EVALUATES.search, calls_after(frame, only_next=True)))
    calls = calls_after(frame)
    return any(map(_EVALUATES.search, calls)) or bool(calls & _READS and calls - _RUNS_NOTHING)
