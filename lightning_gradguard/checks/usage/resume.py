"""`resume_mismatch`: a resumed run does not go on from its checkpoint's weights, optimizer state or learning rate."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note, with_statement
from lightning_gradguard.finding import Finding
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.gate.update import Update
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.monitor.module_index import is_from_torch, parameters_of, unwrapped
from lightning_gradguard.monitor.saved_state import SavedOptimizer, SavedState, first_moment, sample_of
from lightning_gradguard.source.program import is_call_of, last_name
from lightning_gradguard.support import words
from lightning_gradguard.support.ownership import is_a

KIND = "resume_mismatch"

_APART, _FAR_APART = 0.02, 0.5  # relative distances: beyond a cast; beyond an optimizer's own swap of its weights
_LEAP = 1.2  # times the saved rate
_LOADING = ("load_state_dict", "reset_parameters", "apply", "copy_", "zero_", "fill_", "zeros_", "constant_")
_INITIALIZING = ("normal_", "uniform_", "orthogonal_")  # and torch's functions whose names end in these


@dataclass
class _Rate:
    """A saved learning rate that is watched until it first changes."""

    saved: float
    initial: float | None  # what the optimizer was built with
    is_schedule_new: bool
    seen: list[float] = field(default_factory=list)


class ResumeCheck(Check):
    """Compares the state at the first update with the checkpoint, and then watches the first changes of the rate."""

    name, always_watches = "the comparison with the checkpoint", True

    def __init__(self, context: Context) -> None:
        self._context, self._host, self._index = context, context.host, context.module_index
        self._rates: dict[int, _Rate] = {}
        self._has_compared = False

    def before_update(self, update: Update) -> Findings:
        if self._has_compared:
            return None
        self._has_compared, self.watching = True, False
        saved, optimizers = self._host.saved_state, list(self._host.optimizers)
        if saved is not None and len(saved.optimizers) == len(optimizers):
            states = saved.optimizers
        else:  # a plain loop has loaded them by itself, or they are new
            states = [SavedOptimizer.of(_as_saved(optimizer)) for optimizer in optimizers]
        findings = list(self._weights(saved) if saved is not None else ())
        for index, (optimizer, state) in enumerate(zip(optimizers, states, strict=True)):
            if saved is not None or any(moment is not None for moment in state.moments):
                findings += [dataclasses.replace(f, optimizer=index) for f in self._moments(optimizer, state, saved)]
                self._watch_rate(index, optimizer, state, saved)
        return findings[:1]

    def review(self, entries: Sequence[Entry]) -> Iterator[Finding]:
        for entry in entries if self._rates else ():
            if (watched := self._rates.get(entry.optimizer)) is None or not entry.rates:
                continue
            if max(entry.rates) != (watched.seen or [watched.saved])[-1]:
                watched.seen.append(max(entry.rates))
            if not watched.seen:
                continue
            first, saved = watched.seen[0], watched.saved
            is_back = watched.is_schedule_new or first == watched.initial
            warms_up = len(watched.seen) == 3 and 3 * first < saved and watched.seen == sorted(watched.seen)
            has_leapt = not saved / _LEAP <= first <= saved * _LEAP
            if not has_leapt or is_back or len(watched.seen) == 3:
                del self._rates[entry.optimizer]
                if has_leapt and (is_back or warms_up):
                    yield dataclasses.replace(self._rate_finding(watched), optimizer=entry.optimizer)

    def _weights(self, saved: SavedState) -> Iterator[Finding]:
        keys, live = {unwrapped(key): key for key in saved.weights}, self._index.module.state_dict(keep_vars=True)
        spare = [key for key in saved.weights if key not in live]
        least = _APART if all(map(is_from_torch, self._host.optimizers)) else _FAR_APART
        changed, lost = list[str](), list[str]()
        for optimizer, state in zip(self._host.optimizers, saved.optimizers, strict=False):
            moments = dict(zip(map(id, parameters_of(optimizer)), state.moments, strict=False))
            for parameter in parameters_of(optimizer):
                if (name := self._index.name_of(parameter)) is None or (now := sample_of(parameter)) is None:
                    continue
                key = keys.get(name) or next((key for key in spare if _is_same_name(unwrapped(key), name)), None)
                samples = [] if key is None else [saved.weights[key], *saved.elsewhere.get(key, ())]
                if key is None and moments.get(id(parameter)) is not None and not self._is_kept_elsewhere(saved, now):
                    lost.append(name)
                elif samples and all(_distance(now, sample, any_scale=True) > least for sample in samples):
                    (changed if key in live else lost).append(name)
        if lost:
            summary = f"{words.counted(len(lost), 'parameter')} that had been trained got no values from the checkpoint"
            evidence = {"keys": f"it has {words.names(spare, 2)}, which the model has not"} if spare else {}
            help = "make the checkpoint's keys match the model's, and load strictly"
            yield _finding_for(summary, help, lost, evidence)
        if changed:
            summary = f"{words.counted(len(changed), 'parameter')} lost the checkpoint's values before the first update"
            finding = _finding_for(summary, "initialize them only when `trainer.ckpt_path` is None", changed, {})
            yield self._with_line(finding, _sets_weights, "this overwrites them")

    @staticmethod
    def _is_kept_elsewhere(saved: SavedState, now: Tensor) -> bool:
        """Return whether a weight has been loaded from under another name, as a hook may do."""
        return saved.has_other_tensors or any(_distance(now, other) < _APART for other in saved.weights.values())

    def _moments(self, optimizer: Optimizer, state: SavedOptimizer, saved: SavedState | None) -> Iterator[Finding]:
        parameters = parameters_of(optimizer)
        names = [self._index.name_of(parameter) or "" for parameter in parameters]
        if len(parameters) != len(state.moments) or not all(names):
            return
        held = [at for at, moment in enumerate(state.moments) if moment is not None]
        live = {at: first_moment(getattr(optimizer, "state", {}).get(parameters[at])) for at in held}
        gone = [names[at] for at, now in live.items() if now is None or not now.any()]
        if gone := [name for name in gone if state.moments[names.index(name)].any()]:  # type: ignore[union-attr]
            summary = f"the optimizer's state for {words.counted(len(gone), 'parameter')} is not the checkpoint's"
            finding = _finding_for(summary, "keep the optimizer that Lightning has restored", gone, {})
            yield self._with_line(finding, _resets_optimizer, "this discards it")
        owners = state.names or self._names_by_order(optimizer, saved)
        is_moved = [
            not _is_same_name(unwrapped(owner), name) and any(_is_same_name(unwrapped(owner), each) for each in names)
            for owner, name in zip(owners, names, strict=False)
        ]
        if moved := [at for at in held if is_moved[at : at + 1] == [True]]:
            summary = f"{words.counted(len(moved), 'parameter')} have been given the optimizer's state of others"
            evidence = {"first": f"`{names[moved[0]]}` has that of `{owners[moved[0]]}`"}
            help = "give the optimizer its parameters in a fixed order, since its state is loaded by position"
            yield _finding_for(summary, help, [names[at] for at in moved], evidence)

    def _names_by_order(self, optimizer: Optimizer, saved: SavedState | None) -> list[str]:
        """Return whose state each position holds, if the optimizer has its parameters in the model's order."""
        groups = [list(self._index.names_of(group["params"])) for group in optimizer.param_groups]
        now = {name: at for at, name in enumerate(self._index.parameters)}
        then = {unwrapped(name): at for at, name in enumerate(saved.weights if saved is not None else ())}
        if any(group != sorted(group, key=now.__getitem__) or not then.keys() >= set(group) for group in groups):
            return []
        return [name for group in groups for name in sorted(group, key=then.__getitem__)]

    def _watch_rate(self, index: int, optimizer: Optimizer, state: SavedOptimizer, saved: SavedState | None) -> None:
        own = self._context.schedulers_of(optimizer)
        restored = [steps for steps in saved.schedules if steps] if saved is not None else []
        rate = SavedOptimizer.of({"param_groups": optimizer.param_groups}).rate
        goes_on = [each for each in own if each.last_epoch >= min(restored, default=2)]
        if not state.rate or any(saved is None or max(map(float, each.get_last_lr())) == rate for each in goes_on):
            return  # a schedule that has been restored may do what it likes
        own = [each for each in own if each not in goes_on]
        is_new = any(max(map(float, each.get_last_lr())) != state.rate for each in own if not _is_reactive(each))
        if saved is not None or is_new:
            self._rates[index] = _Rate(state.rate, optimizer.defaults.get("lr"), is_new)

    def _rate_finding(self, rate: _Rate) -> Finding:
        summary = f"the learning rate was {rate.saved:.3g} in the checkpoint, and starts over from {rate.seen[0]:.3g}"
        if not rate.is_schedule_new:
            finding = _finding_for(summary, "compute it from `global_step`, which is restored", [], {})
            return self._with_line(finding, _sets_rate, "this sets it")
        help = Advice(
            "save the scheduler's `state_dict()` too, and load it",
            "return the scheduler from `configure_optimizers`, so that Lightning saves and restores it",
        )
        return _finding_for(summary, help, [], {"scheduler": "it is at its first step"})

    def _with_line(self, finding: Finding, matches: Callable[[ast.AST], bool], label: str) -> Finding:
        return with_statement(finding, self._context.program().statements(matches), label)


def _is_reactive(scheduler: object) -> bool:
    """Return whether a scheduler only ever builds on the rate that it finds, so that it cannot start over."""
    return is_a(scheduler, "ReduceLROnPlateau", "StepLR", "MultiStepLR", "ExponentialLR")


def _as_saved(optimizer: Optimizer) -> dict[str, object]:
    """Return a view of an optimizer in the form of its `state_dict`, whose hooks must not be run."""
    return {"param_groups": optimizer.param_groups, "state": dict(getattr(optimizer, "state", {}))}


def _is_same_name(first: str, second: str) -> bool:
    """Return whether two names are one, as seen from different modules."""
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")


def _distance(now: Tensor, saved: Tensor | None, *, any_scale: bool = False) -> float:
    if saved is None or saved.shape != now.shape:
        return 0.0 if any_scale else 1.0
    scale = (now @ saved / (now @ now)).nan_to_num().clamp_min(0) if any_scale else 1  # a step may normalize it
    return float(((scale * now - saved).norm() / saved.norm()).nan_to_num(0, 1))


def _finding_for(summary: str, help: str, names: Sequence[str], evidence: dict[str, str]) -> Finding:
    finding = Finding(KIND, "warning", summary, help, "observed", parameters=tuple(names), evidence=evidence)
    return with_ignore_note(finding)


def _sets_weights(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign):
        return any(last_name(target) == "data" for target in node.targets)
    return isinstance(node, ast.Call) and (
        is_call_of(node, *_LOADING) or (last_name(node.func) or "").endswith(_INITIALIZING)
    )


def _resets_optimizer(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign):
        return any(isinstance(t, ast.Attribute) and t.attr in ("state", "optimizers") for t in node.targets)
    receiver = getattr(getattr(node, "func", None), "value", node)
    return is_call_of(node, "setup_optimizers") or (is_call_of(node, "clear") and last_name(receiver) == "state")


def _sets_rate(node: ast.AST) -> bool:
    is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_store and getattr(getattr(node, "slice", None), "value", None) == "lr"
