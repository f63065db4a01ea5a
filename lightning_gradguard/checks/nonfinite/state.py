"""`nonfinite_state`: when to look for poisoned weights, buffers and optimizer state, and what to do about them."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from lightning_gradguard.checks.nonfinite import state_findings, state_search
from lightning_gradguard.core.check import Alarm, Check, Findings
from lightning_gradguard.core.symptoms import Symptoms
from lightning_gradguard.core.update import PendingUpdate
from lightning_gradguard.finding import POISONED, Finding
from lightning_gradguard.monitor.module_index import is_from_torch
from lightning_gradguard.monitor.state import Poison, StateScanner, could_overflow, is_fragile, safe_norm
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayer import Replayer
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import torch_private

KIND = "nonfinite_state"
_NO_BUFFERS: tuple[list[tuple[str, Tensor]], slice] = [], slice(0)


class StateCheck(Check):
    """Small buffers are read with every update. The rest is scanned on inspected steps, and when it may be poisoned."""

    name = "the scan of the weights"
    width, is_local = 2, True

    def __init__(self, policy: Policy, replayer: Replayer) -> None:
        self._wanted, self._replayer = policy.wants(KIND), replayer
        self._host, self._index, self._kept = replayer.host, replayer.module_index, replayer.kept
        self._scanner = StateScanner(self._index)
        self._at_start: set[str] = set()
        self._harmful: set[str] = set()  # reported, and still in the model
        self._let_through = False  # a harmful update has been applied, and whatever is poisoned since is its doing
        self._clean_step: int | None = None
        self._is_scanned = False
        self._last_update: PendingUpdate | None = None
        self._read = _NO_BUFFERS  # those that are read with the pending update, and their place among its norms
        self._buffers: list[Poison] = []  # that have turned non-finite in the pending update's steps
        self._uncopied: list[Poison] = []  # running statistics that the last scan found, and no snapshot has
        self._fragile: dict[int, bool] = {}  # by optimizer
        self._others: tuple[list[Tensor], object] = [], None  # read buffers that are no statistics, and their versions
        self.has_bad_buffers = False  # on any rank

    def begin_step(self, step: Step) -> Findings:
        self._is_scanned = False
        return self._begin(step) if self._clean_step is None and self._wanted else None

    def _begin(self, step: Step) -> Iterator[Finding]:
        """The verdict waits for the first update, since a first forward may initialise a weight."""
        self._clean_step = step.moment.global_step
        poisons = self._scanner.scan(self._host.optimizers)
        self._at_start = {poison.label for poison in poisons if _stops_training(poison)}
        harmless = [poison for poison in poisons if poison.label not in self._at_start]
        self._scanner.accept(harmless)
        doubtful = [p for p in harmless if self._is_statistic(p) or (p.role == "parameter" and p.values.nan)]
        self._is_scanned = not (self._at_start or doubtful)
        if doubtful:
            yield dataclasses.replace(state_findings.from_the_start(doubtful), severity="warning")

    def ordinary_up_to(self) -> float:
        if self._harmful or self._at_start or self._let_through or any(self._fragile.values()):
            return 0.0
        return min(map(safe_norm, self._host.optimizers))

    def suits_a_flag(self, update: PendingUpdate) -> bool:
        """Any buffer but a running statistic may turn non-finite on purpose, if the step writes to it."""
        others = [buffer for name, buffer in self._read[0] if not self._tracks_statistics(name)]
        before, self._others = self._others, (others, torch_private.ids_and_versions(others))
        return not self._scanner.known and (not others or before[1] == self._others[1])

    def before_read(self, update: PendingUpdate) -> None:
        self._is_scanned, self._read = False, _NO_BUFFERS
        if copied := self._kept.recorder.copied_buffers:
            buffers = [
                (n, b) for n, slots, key in copied if (b := slots.get(key)) is not None and b.is_floating_point()
            ]
            self._read = buffers, update.include(self._scanner.to_read(buffers))

    def measure(self, update: PendingUpdate) -> Sequence[float]:
        (buffers, place), self._buffers, self._uncopied = self._read, [], []
        if buffers and update.stats is not None:
            self._buffers = self._scanner.among_buffers(buffers, update.stats.other_norms[place])
        checksum = 0
        for poison in self._buffers:
            checksum += 1 + zlib.crc32(f"{poison.name} {poison.values.word}".encode())
        return checksum, bool(self._at_start and self.new_poison())

    def judge(self, update: PendingUpdate, total: Symptoms, sums: Sequence[float]) -> Alarm | None:
        buffers, weights = sums
        self.has_bad_buffers = bool(buffers)
        # Buffers that turn bad along with the loss have its cause.
        if not (weights or total.learning_rate or (buffers and not (total.gradients or total.loss))):
            return None
        if not self._wanted:
            self._scanner.accept(self._buffers)
            return None
        signature = KIND, total.signature, buffers, bool(weights)
        return Alarm(total.finding(), partial(self._explain, update, total), total.harmful, signature)

    def _explain(self, update: PendingUpdate, total: Symptoms) -> Finding | None:
        if poisons := self.new_poison():
            return self.condemn_weights(poisons)
        if update.stats is not None and not all(map(math.isfinite, update.stats.learning_rates)):
            return state_findings.learning_rate(update.index, update.stats.learning_rates)
        finding = self._explain_buffers(self._buffers) if self._buffers else None
        if finding is not None and finding.severity == "error" and total.overflow:
            return dataclasses.replace(finding, severity="warning")  # the scaler skips the step, and they are put back
        return finding

    def settle(self, update: PendingUpdate, total: Symptoms, finding: Finding | None, undo: bool) -> list[str]:
        self._let_through |= finding is not None and total.harmful and not undo
        if not undo:
            (self._condemn if finding and finding.severity == "error" else self._scanner.accept)(self._buffers)
            return ["some buffers stay poisoned"] * self.has_bad_buffers
        mended = [state_search.mend(self._replayer, poison) for poison in (*self._buffers, *self._uncopied)]
        if not all(mended):
            return ["some buffers stay poisoned"]
        return ["poisoned buffers were put back"] * self.has_bad_buffers + [
            "running statistics with no copy were reset"
        ] * ("reset" in mended)

    def after_update(self, update: PendingUpdate) -> Findings:
        self._is_scanned = False
        if not self._wanted or update.vetoed or update.overflowed or self._let_through:
            return None
        # With no statistics it has gone ahead unchecked.
        self._last_update = update if update.stats is not None else None
        if self.inspecting or update.index not in self._fragile:
            self._fragile[update.index] = is_fragile(update.optimizer)
        risky = update.stats is None or could_overflow(update.optimizer, update.stats, self._fragile[update.index])
        if (risky or self.inspecting) and not self._harmful:
            return self.scan(just_updated=True, by_update=risky)
        return None

    def scan_state(self) -> Findings:
        return self.scan() if self._wanted or self._let_through else None

    def end_fit(self) -> Findings:
        return self.scan_state() if self._clean_step is not None else None

    def state_is_sound(self) -> bool | None:
        return False if self._harmful or self._at_start else self._is_scanned or None

    def scan(
        self,
        *,
        just_updated: bool = False,
        by_update: bool = False,
        outside: Step | None = None,
    ) -> list[Finding]:
        """Scan everything, and return what is new. ``outside`` is a step that has moved weights out of reach."""
        self._is_scanned = False
        poisons = self._scanner.scan(self._host.optimizers)
        weights = [poison for poison in poisons if poison.role != "buffer"]
        read = {name for name, _, _ in self._kept.recorder.copied_buffers} if just_updated else set()
        buffers = [poison for poison in poisons if poison.role == "buffer" and poison.name not in read]
        self._harmful &= self._scanner.known
        self._at_start &= {poison.label for poison in weights}
        self._is_scanned = True
        if self._let_through:
            self._condemn([*weights, *filter(self._is_statistic, buffers)])
            self._let_through = bool(self._harmful)
            return []
        if not poisons:
            self._clean_step = self._host.moment().global_step
        if weights and outside is not None and not self._at_start:
            was_ruined = bool(self._harmful)
            self._condemn(weights)
            return [] if was_ruined else [state_findings.outside_step(weights, outside)]
        if weights:
            return [self.condemn_weights(weights, just_updated=just_updated, by_update=by_update)]
        found = self._explain_buffers(buffers) if buffers else None
        (self._condemn if found is not None and found.severity != "info" else self._scanner.accept)(buffers)
        return (
            []
            if found is None
            else [dataclasses.replace(found, weights="the weights are finite, and these buffers not")]
        )

    def new_poison(self) -> list[Poison]:
        """Weights and optimizer state that have turned non-finite. Buffers have a path of their own."""
        self._index.refresh()
        found, read = self._scanner.scan(self._host.optimizers), {poison.name for poison in self._buffers}
        poisons = [poison for poison in found if poison.role != "buffer"]
        self._uncopied = [poison for poison in found if self._is_statistic(poison) and poison.name not in read]
        self._at_start &= {poison.label for poison in poisons}
        self._harmful &= self._scanner.known
        self._is_scanned = not poisons
        return poisons

    def condemn_weights(
        self,
        poisons: list[Poison],
        *,
        just_updated: bool = False,
        by_update: bool = False,
        during: PendingUpdate | None = None,
    ) -> Finding:
        """The finding on poisoned weights, which are not reported again."""
        initial, finding = [poison for poison in poisons if poison.label in self._at_start], None
        self._condemn(poisons)
        if initial:
            finding = state_findings.from_the_start(initial)
            finding = self._kept.steps[0].moment.stamp(finding) if self._kept.steps else finding
        elif (
            during is not None
            and during.steps
            and during.stats
            and (during.is_partly_applied or not during.stats.parameters)
        ):
            finding = state_findings.outside_step(poisons, during.steps[-1])
        elif not by_update:
            replayer = self._replayer
            with replayer.ending_run(replayer.errors_end_run):
                search = partial(state_search.writer_of, replayer, poisons, just_updated, self._clean_step)
                finding = replayer.search(KIND, search)
        finding = finding or self._blame_last_update(poisons, just_updated)
        return dataclasses.replace(finding or state_findings.since(poisons, self._clean_step), weights=POISONED)

    def _blame_last_update(self, poisons: list[Poison], certain: bool) -> Finding | None:
        update = self._last_update
        if update is None or update.stats is None or not (update.steps and update.stats.parameters):
            return None
        # torch's own optimizers are scanned whenever they could overflow, so their unscanned steps are sound.
        if not certain and is_from_torch(update.optimizer):
            return None
        origin = self._replayer.locator.span(update.site, "this step wrote it", op="step") if certain else None
        made = state_findings.after_update(poisons, update.optimizer, update.index, update.stats.norm, origin, certain)
        return update.steps[-1].moment.stamp(made)

    def _condemn(self, poisons: Sequence[Poison]) -> None:
        self._scanner.accept(poisons)
        self._harmful.update(poison.label for poison in poisons)
        self._at_start = set()

    def _explain_buffers(self, poisons: list[Poison]) -> Finding | None:
        """None if the values were put there on purpose, as a mask or a starting bound is."""
        replayer, statistics = self._replayer, any(map(self._is_statistic, poisons))
        if not statistics and state_search.look_deliberate(replayer, poisons):
            return None
        step = state_search.last_clean_step(replayer, poisons[0]) or self._kept.latest
        if step is not None and replayer.why_not(step) is None:
            verdict = replayer.search(KIND, state_search.buffers_writer, replayer, step, poisons)
            if verdict is not None:
                return verdict if isinstance(verdict, Finding) else None
        finding = state_findings.since(poisons, self._clean_step)
        finding = finding if step is None else step.moment.stamp(finding)
        if statistics:
            return finding
        # Hooks reset bounds to infinity and fill tables with NaN for "not measured yet".
        return dataclasses.replace(finding, severity="info") if any(p.values.nan for p in poisons) else None

    def _is_statistic(self, poison: Poison) -> bool:
        return poison.role == "buffer" and self._tracks_statistics(poison.name)

    def _tracks_statistics(self, name: str) -> bool:
        return bool(getattr(self._index.owner_of(name), "track_running_stats", False))


def _stops_training(poison: Poison) -> bool:
    """A parameter may hold -inf as a mask, and a frozen one may never be read."""
    if poison.role == "parameter":
        return poison.tensor.requires_grad and poison.values.nonfinite > poison.values.negative_inf
    return poison.role == "optimizer state"
