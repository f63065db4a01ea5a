"""`eval_mode_training`: dropout or normalization was put into eval mode by accident, and stays there."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note, with_statement
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.modes import Switch, depends_on_mode, is_followed_by_scoring, switches_in
from lightning_gradguard.source.program import last_name
from lightning_gradguard.support import words
from lightning_gradguard.support.ownership import is_a
from lightning_gradguard.support.patches import Patches

KIND = "eval_mode_training"

_LASTING = 10  # updates, since a step may switch layers off and on again
_SHARED = "these layers belong to two networks: give the one that is kept in eval mode a `copy.deepcopy` of them"
_LEFT = "call `train()` on it once the evaluation is done, best in a `finally` block"


class EvalModeCheck(Check):
    """Finds the layers that stay in eval mode, and looks in the source for the call that switched them.

    Before it warns, it watches one step, which may switch them to training mode and back.
    """

    name, has_suspicions = "the check of the layers' modes", True

    def __init__(self, context: Context) -> None:
        self._context, self._follower, self._index = context, context.follower, context.host.module_index
        self._layers: list[nn.Module] = []
        self._were_on = set(context.host.training_at_setup)  # by id
        self._ages: Counter[int] = Counter()  # in updates, by id
        self._judged: set[int] = set()
        self._trained: set[int] = set()
        self._pending: list[tuple[Finding, list[nn.Module]]] = []
        self._patches, self._is_watching = Patches(), False

    def begin_step(self, step: Step) -> None:
        if self.inspecting:
            self._layers = [module for _, module in self._index.modules if depends_on_mode(module)]
            self._were_on.update(id(layer) for layer in self._layers if layer.training)
        if self._pending and not self._is_watching:
            self._drop_switched_on()
            if self._follower.meets_compiled_code():  # Dynamo would trace the patch
                self._pending = []
            self._is_watching, train = True, nn.Module.train

            def watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                result = train(module, *args, **kwargs)
                self._drop_switched_on()
                return result

            if self._pending:
                self._patches.set_for_thread(nn.Module, "train", watched)

    def end_batch(self) -> Findings:
        if not self._is_watching:
            # A review finds the layers off. The next may be far away, so their time is counted here.
            entries = self._context.history.unreviewed
            return self.review(entries) if len(entries) == _LASTING and self._ages.keys() - self._judged else None
        findings = [finding for finding, _ in self._pending]
        self.reset()
        return findings

    def review(self, entries: Sequence[Entry]) -> Findings:
        if not entries:
            return None
        self._were_on.update(id(layer) for layer in self._layers if layer.training)
        off = [layer for layer in self._layers if not layer.training]
        self._ages = Counter({id(each): self._ages.get(id(each), -len(entries)) + len(entries) for each in off})
        self._judged &= self._ages.keys()
        lasting = [layer for layer in off if self._ages[id(layer)] >= _LASTING and id(layer) not in self._judged]
        if not lasting:
            self.watching = bool(self._pending or self._ages.keys() - self._judged)
            return None
        self._judged.update(map(id, lasting))
        self._trained = {id(parameter) for entry in entries[-4:] for parameter in entry.parameters}
        verdicts = list(self._judge(lasting))
        self._pending += [verdict for verdict in verdicts if verdict[0].severity == "warning"]
        self.watching = bool(self._pending or self._ages.keys() - self._judged)
        return [finding for finding, _ in verdicts if finding.severity == "info"]

    def end_fit(self) -> Findings:
        return self.end_batch() if self._is_watching else None

    def close(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._patches.undo()
        self._pending, self._is_watching, self.watching = [], False, False

    def _drop_switched_on(self) -> None:
        self._pending = [pair for pair in self._pending if not any(layer.training for layer in pair[1])]

    def _judge(self, layers: list[nn.Module]) -> Iterator[tuple[Finding, list[nn.Module]]]:
        if shared := [layer for layer in layers if self._is_shared(layer)]:
            spans = [switch.span for switch in switches_in(self._context.program(), builders=True)]
            yield with_statement(self._finding(shared, _SHARED, is_sure=True), spans, "this switches them"), shared
        groups: defaultdict[str, list[nn.Module]] = defaultdict(list)
        modules = dict(self._index.modules)
        for layer in layers:
            if id(layer) in self._were_on and layer not in shared and (name := self._index.name_of(layer)):
                groups[_outermost_off(name, modules)].append(layer)
        for name, group in groups.items():
            if modules[name] not in group and self._trains(modules[name]):  # else it is deliberate, or frozen
                program = self._context.program()
                switches = [switch for switch in switches_in(program) if _may_reach(switch, name, modules)]
                is_sure = bool(switches) and all(is_followed_by_scoring(each, program, modules) for each in switches)
                finding = self._finding(group, _LEFT, is_sure=is_sure)
                label = "this switches them, and nothing switches them back"
                yield with_statement(finding, [switch.span for switch in switches], label), group

    def _trains(self, module: nn.Module | None) -> bool:
        groups = [group for optimizer in self._context.host.optimizers for group in optimizer.param_groups]
        moving = {id(p) for group in groups if group.get("lr") != 0 for p in group["params"]} & self._trained
        return module is not None and any(id(parameter) in moving for parameter in module.parameters())

    def _is_shared(self, layer: nn.Module) -> bool:
        """Return whether a layer trains as part of one network, and was put in eval mode as part of another."""
        named = list(self._index.module.named_modules(remove_duplicate=False))
        paths, modules = [name.split(".") for name, module in named if module is layer], dict(named)
        prefixes = [[".".join(path[:depth]) for depth in range(1, len(path))] for path in paths]
        chains = [[modules[name] for name in names if name in modules] for names in prefixes]  # a name may have dots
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
            evidence={"layers": f"{kinds}; in eval mode, dropout is off and running statistics stand still"},
        )
        return with_ignore_note(finding)


def _outermost_off(name: str, modules: dict[str, nn.Module]) -> str:
    """Return the name of the largest module that encloses a layer and is, like the layer, in eval mode."""
    while name and (parent := name.rpartition(".")[0]) in modules and not modules[parent].training:
        name = parent
    return name


def _may_reach(switch: Switch, name: str, modules: dict[str, nn.Module]) -> bool:
    """Return whether a call that switches the mode may apply to the module ``name``: not if it names another."""
    receiver, code = switch.receiver, switch.code
    if isinstance(receiver, ast.Name) and code.co_varnames[:1] == (receiver.id,) and "." in code.co_qualname:
        cls = code.co_qualname.split(".")[-2]
        meant = [other for other, module in modules.items() if is_a(module, cls)]
    else:
        meant = [other for other in modules if other.rpartition(".")[2] == last_name(receiver)]
    return not meant or name in meant
