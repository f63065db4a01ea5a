"""Poisoned weights, buffers and optimizer state: when to look for them, and who is to blame."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from types import CodeType
from typing import Literal

from torch import nn

from lightning_gradguard.checks.nonfinite import state_findings as nonfinite_state
from lightning_gradguard.engine.run import Run, Update
from lightning_gradguard.finding import Finding
from lightning_gradguard.monitor.state import Poison, StateScanner, could_overflow
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.replay.snapshot import Step
from lightning_gradguard.support.tensors import Summary, is_nonfinite
from lightning_gradguard.trace.provenance import Provenance
from lightning_gradguard.trace.stack import Frame
from lightning_gradguard.trace.writes import Write, Writes

KIND = "nonfinite_state"
POISONED = "poisoned: do not resume from these weights"


class StateWatch:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.scanner = StateScanner(run.module_index)
        self._at_start: set[str] = set()
        self._harmful: set[str] = set()  # reported, and still in the model
        self._clean_step = 0
        self._last_update: tuple[Update, Moment] | None = None

    @property
    def suspects_start(self) -> bool:
        return bool(self._at_start)

    @property
    def ruined(self) -> bool:
        return bool(self._harmful)

    def begin(self) -> None:
        """Scan before the first step. The verdict waits for it, since a first forward may initialise a weight."""
        poisons = self.scanner.scan(self._run.host.optimizers)
        self._clean_step = self._run.host.moment().global_step
        self._at_start = {poison.label for poison in poisons if self._stops_training(poison)}
        if self._at_start:
            self._run.clean_checkpoint = None  # the one that was resumed from
        harmless = [poison for poison in poisons if poison.label not in self._at_start]
        self.scanner.accept(harmless)
        if doubtful := [p for p in harmless if self._is_statistic(p) or (p.role == "parameter" and p.values.nan)]:
            finding = dataclasses.replace(nonfinite_state.from_the_start(doubtful), severity="warning")
            self._run.report(self._run.stamp(finding))

    def new_poison(self) -> list[Poison]:
        """Weights and optimizer state that have turned non-finite. Buffers have a path of their own."""
        poisons = [poison for poison in self.scanner.scan(self._run.host.optimizers) if poison.role != "buffer"]
        self._at_start &= {poison.label for poison in poisons}
        return poisons

    def condemn(self, poisons: Sequence[Poison]) -> None:
        self.scanner.accept(poisons)
        self._harmful.update(poison.label for poison in poisons)
        self._at_start = set()

    def after_update(self, update: Update) -> None:
        run, step = self._run, self._run.window.latest
        if update.reading is None or update.vetoed or update.overflowed or step is None:
            return
        self._last_update = update, step.moment
        risky = could_overflow(update.optimizer, update.reading)
        if (risky or run.watching) and not self.ruined:
            self.check(just_updated=True, by_update=risky)

    def check(self, *, just_updated: bool = False, by_update: bool = False, may_raise: bool = True) -> None:
        """Scan everything, and report what is new."""
        run = self._run
        poisons = self.scanner.scan(run.host.optimizers)
        weights = [poison for poison in poisons if poison.role != "buffer"]
        watched = {name for name, _, _ in run.window.recorder.copied_buffers} if just_updated else set()
        buffers = [poison for poison in poisons if poison.role == "buffer" and poison.name not in watched]
        self._harmful &= self.scanner.known
        if not poisons:
            self._clean_step = run.host.moment().global_step
        if weights:
            finding = self.explain_weights(weights, just_updated=just_updated, by_update=by_update)
            self.condemn(weights)
        elif buffers and (found := self.explain_buffers(buffers)) is not None:
            finding = dataclasses.replace(found, weights="the weights are intact, but these buffers are not")
            (self.condemn if finding.severity != "info" else self.scanner.accept)(buffers)
        else:
            self.scanner.accept(buffers)
            return
        if may_raise:
            run.report(finding)
        elif not run.policy.ignores(finding):
            run.reporter.publish_own(finding)

    def explain_weights(self, poisons: list[Poison], *, just_updated: bool = False, by_update: bool = False) -> Finding:
        run = self._run
        if initial := [poison for poison in poisons if poison.label in self._at_start]:
            first = run.window.steps[0].moment if run.window.steps else None
            return run.stamp(dataclasses.replace(nonfinite_state.from_the_start(initial), weights=POISONED), first)
        finding = None if by_update else run.diagnose(KIND, self._find_writer, poisons, just_updated)
        if finding is None and self._last_update is not None:
            update, moment = self._last_update
            # torch's own optimizers are scanned whenever they could overflow, so their unscanned steps are sound.
            if just_updated or not type(update.optimizer).__module__.startswith("torch.optim."):
                origin = run.locator.span(update.site, "this step wrote it", op="step") if just_updated else None
                norm = update.reading.norm if update.reading else 0.0
                made = nonfinite_state.after_update(poisons, update.optimizer, update.index, norm, origin, just_updated)
                finding = run.stamp(made, moment)
        finding = finding or run.stamp(nonfinite_state.since(poisons, self._clean_step))
        return dataclasses.replace(finding, weights=POISONED)

    def _find_writer(self, poisons: list[Poison], in_this_step: bool) -> Finding | None:
        """The weights are past replaying. But if just one line besides the optimizer writes to them, it did."""
        run, step = self._run, self._run.window.latest
        if step is None or run.why_no_replay(step) is not None:
            return None
        earlier = step if in_this_step else run.window.before(step) or step
        lines: dict[Frame, tuple[Write, Moment]] = {}
        for replayed in dict.fromkeys((earlier, step)):
            with run.sandbox.open(replayed) as stage:
                writes = Writes(stage.tracer, stage.places)
                stage.observe(writes)
                stage.run(hooks=True)
                if not in_this_step and (replayed is not step or step.updates):
                    stage.run_hooks_between_batches()
                for write in writes.writes_to(poisons[0].tensor):
                    frame = write.stack.user_frame(run.module_index.ownership)
                    # Had the last step read it after this write, the poison would have shown in that step.
                    early = writes.is_read_after(poisons[0].tensor, write) or write.stack.depth_of(_is_batch_start)
                    if frame is not None and write.route in ("op", "data"):
                        lines.setdefault(frame, (write, step.moment if early else earlier.moment))
        if len({(frame.code, frame.position[0]) for frame in lines}) != 1:
            return None
        write, moment = next(iter(lines.values()))
        return run.stamp(nonfinite_state.written_by(poisons, write.stack, write.name, run.locator, None), moment)

    def explain_buffers(self, poisons: list[Poison]) -> Finding | None:
        """None if the values were put there on purpose, as a mask or a starting bound is."""
        run = self._run
        step = self.last_clean_step(poisons[0]) or run.window.latest
        if step is not None and run.why_no_replay(step) is None:
            verdict = run.diagnose(KIND, self._replay_buffers, step, poisons)
            if verdict is not None:
                return verdict if isinstance(verdict, Finding) else None
        finding = run.stamp(nonfinite_state.since(poisons, self._clean_step), None if step is None else step.moment)
        if any(map(self._is_statistic, poisons)):
            return finding
        # Hooks reset bounds to infinity and fill tables with NaN for "not measured yet".
        return dataclasses.replace(finding, severity="info") if any(p.values.nan for p in poisons) else None

    def last_clean_step(self, poison: Poison) -> Step | None:
        window = self._run.window
        for step in reversed([*([window.previous] if window.previous else []), *window.steps]):
            saved = step.saved_buffer(poison.name)
            if saved is not None and not (Summary.of(saved).nan if poison.values.nan else is_nonfinite(saved)):
                return step
        return None

    def _replay_buffers(self, step: Step, poisons: list[Poison]) -> Finding | Literal["deliberate"] | None:
        run = self._run
        with run.sandbox.open(step) as stage:
            provenance = Provenance(stage.places, stage.rows())
            stage.observe(provenance)
            stage.run(hooks=True)
            if step is not run.window.latest or step.updates:
                stage.run_hooks_between_batches()
            buffers = run.module_index.buffers()
            made = [
                (writer, cause, poison)
                for poison in poisons
                if (buffer := buffers.get(poison.name)) is not None
                and (writer := provenance.writer_of(buffer)) is not None
                and (cause := provenance.cause_of(buffer)) is not None
            ]
        harmful = [entry for entry in made if not (entry[1].is_mask or entry[1].how == "written")]
        if not harmful:
            return "deliberate" if made else None
        writer, cause, first = min(harmful, key=lambda entry: entry[0].index)
        ordered = [first, *(poison for _, _, poison in harmful if poison is not first)]
        return run.stamp(
            nonfinite_state.written_by(ordered, writer.stack, writer.name, run.locator, cause), step.moment
        )

    def _stops_training(self, poison: Poison) -> bool:
        """A parameter may hold -inf as a mask, and a frozen one may never be read."""
        if poison.role == "parameter":
            return poison.tensor.requires_grad and poison.values.nonfinite > poison.values.negative_inf
        return poison.role == "optimizer state"

    def _is_statistic(self, poison: Poison) -> bool:
        owner: nn.Module = self._run.module_index.owner_of(poison.name)
        return poison.role == "buffer" and bool(getattr(owner, "track_running_stats", False))


def _is_batch_start(code: CodeType) -> bool:
    return code.co_name == "on_train_batch_start"
