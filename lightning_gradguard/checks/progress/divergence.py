"""`divergence`: the loss runs away over many steps. Other findings get the first sign of it as their history."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.roles import Check
from lightning_gradguard.checks.wording import as_suspicion, with_ignore_note
from lightning_gradguard.finding import FIRST_SIGN, Finding, Severity, with_evidence, with_notes
from lightning_gradguard.kinds import VALUE_KINDS
from lightning_gradguard.monitor.growth import Growth
from lightning_gradguard.monitor.history import Entry
from lightning_gradguard.monitor.module_index import parameters_of
from lightning_gradguard.monitor.norms import read_norms
from lightning_gradguard.monitor.trend import BLOCK, Level, Trend
from lightning_gradguard.replay.step import Step
from lightning_gradguard.support import words
from lightning_gradguard.support.nested import tensor_fields
from lightning_gradguard.support.tensors import floats_of

KIND = "divergence"

# How many times its untrained size a loss must reach: by itself, and if the weights have run away with it.
# A new term or a new stage can raise a healthy loss a thousandfold, but leaves the weights' norm alone.
_FAR, _FAR_WITH_WEIGHTS = 3000, 30
_BEFORE_A_NAN = 100  # times that size, from which a NaN is the end of a runaway and not an op's fault
_ABOVE_NOISE = 6  # times the loss's usual change, since the best of a noisy loss is only its luckiest
_LEVEL = 3  # times, within which losses count as alike
_AFTERMATH = ("zero_gradient", "nonfinite_validation")  # warnings that a divergence may be the cause of
_RELAPSE = 12  # blocks for which a loss that had fallen must be back up
_LOST = 0.3  # of what it had gained; a warm restart costs less, or not for so long
# Learning rates that are to blame by themselves: times the one before, or the highest at which the loss fell.
_JUMPED, _UNTRIED = 10, 30
_RAISED = 1.5  # times that highest one, which is to blame only if the weights grow too
_ABRUPT = 0.8  # of the whole rise, within its first blocks; a value that is being learnt rises gradually
_RUN_AWAY, _SOON = 2, 256  # times the weights' norm; within so many steps of the first sign
_RAW = 20  # the root mean square of a field that has not been standardized
_SUDDEN_GROWTH, _SUDDEN, _LEAST_WEIGHTS = 3, 20, 100  # times the weights' norm; in so many steps; of so many values

_STEADY = "the weights have not run away with it, so the objective or the data may have changed"
_HELP = (
    "lower the learning rate, or warm it up for longer, and clip gradients; check that the schedule does not grow, "
    "that the loss has the right sign and a floor, and that targets made by the model are detached and held still"
)


class DivergenceCheck(Check):
    """Detects divergence from the history of updates. It asks whether the weights ran away with the loss.

    A loss that rises under steady weights has another objective or other data, which is no fault.
    """

    name, has_suspicions = "the check for divergence", True

    def __init__(self, context: Context) -> None:
        self._policy, self._context, self._history = context.policy, context, context.history
        self._trends: defaultdict[int, Trend] = defaultdict(Trend)
        self._reported: set[tuple[int, Severity]] = set()
        self._signs: dict[int, object] = {}  # the first sign of each divergence that was warned of
        self._weights_at_start: float | None = None
        self._weighed_at = 0  # updates
        self._last_seen: Entry | None = None
        self._unjudged: set[int] = set()  # the optimizers that have completed a block
        self._growth, self._weighings, self._next_weighing = Growth(), 0, 0
        self._high_for: Counter[int] = Counter()  # reviews in a row that found an optimizer's loss raised

    def begin_step(self, step: Step) -> None:
        if self._weights_at_start is None:
            self._weights_at_start = math.hypot(*self._weigh(step.moment.global_step))

    def is_running_away(self, index: int) -> bool:
        """Return whether an optimizer's last losses are far above their size before training."""
        self._take(self._history.unreviewed)
        trend = self._trends[index]
        return bool(trend.recent) and abs(Level.of(list(trend.recent)[-3:]).loss) > 10 * trend.size

    def begins_a_stage(self, index: int, step: int) -> bool:
        """Return whether the loss jumped at this step and kept its new level, under steady weights."""
        since = [e for e in self._history.entries if e.optimizer == index and e.global_step >= step][:BLOCK]
        losses = [abs(entry.loss) for entry in since if entry.loss is not None and entry.was_applied]
        if len(losses) < BLOCK or since[0].global_step != step:
            return False
        is_level = max(losses) < _LEVEL * losses[0] and statistics.median(losses) > losses[0] / _LEVEL
        is_steep = statistics.median(entry.norm for entry in since) > since[0].norm / _LEVEL**2
        self._weigh(since[-1].global_step + 1)
        return is_level and is_steep and self._grown(index, step) < _RUN_AWAY

    def has_reported(self, index: int) -> bool:
        return (index, "warning") in self._reported

    def review(self, entries: Sequence[Entry]) -> Iterator[Finding]:
        self._take(entries)
        due, self._unjudged = self._unjudged, set()
        for index in sorted(due):
            self._weigh_if_high(index)
            yield from self._once(index, self._judge(index, has_ended=False))
            yield from self._once(index, self._never_learnt(index))

    def first_sign(self) -> int | None:
        self._take(self._history.unreviewed)
        signs = [step for trend in self._trends.values() if (step := trend.first_sign()) is not None]
        return min(signs, default=None)

    def after_rewind(self, global_step: int) -> None:
        self._take(self._history.unreviewed)
        for trend in self._trends.values():
            trend.forget_from(global_step)
        self._reported, self._signs, self._growth = set(), {}, Growth()

    def checkup(self, batches: int) -> None:
        if self._history.entries:
            norms = {name: digest.norm for name, digest in self._context.weights.digests(batches).items()}
            self._growth.note(self._history.entries[-1].global_step + 1, norms)

    def end_fit(self) -> Iterator[Finding]:
        for index, trend in list(self._trends.items()):
            if trend.blocks and (trend.spikes or trend.jump) and (sign := trend.first_sign()) is not None:
                start, best = trend.untrained.loss, (trend.best or trend.untrained).loss
                is_after_an_update = sign in (level.global_step for level in (*trend.spikes, *(trend.jump or ())[:1]))
                if is_after_an_update and trend.last(1).loss - best > max(start - best, _LOST * abs(start)):
                    self._context.reporter.checkpoints.note_ruin(sign)  # the run ends too soon to say more
            yield from self._once(index, self._judge(index, has_ended=True) if trend.blocks else None)

    def with_history(self, finding: Finding) -> Finding | None:
        if finding.kind in _AFTERMATH and (sign := self._signs.get(finding.optimizer or 0)) is not None:
            return with_evidence(finding, **{FIRST_SIGN: sign})
        if finding.kind == KIND or (finding.severity != "error" and finding.kind not in VALUE_KINDS):
            return None
        self._take(self._history.unreviewed)
        index = finding.optimizer or 0
        trend, growth = self._trends[index], self._sudden_growth()
        if not trend.recent:
            return None
        if finding.kind in VALUE_KINDS and (jumped := self._after_jump(finding, trend)) is not None:
            return jumped
        peak = max(list(trend.recent)[-3:], key=lambda point: abs(point.loss))
        has_run_off = abs(peak.loss) > _BEFORE_A_NAN * trend.size
        if not (has_run_off or growth or self.has_reported(index)):
            return None
        onset = trend.onset(rising=peak.loss > 0) if has_run_off or not growth else trend.first[0]
        story = self._story(index, onset, peak) if has_run_off or not growth else f"the weights grew {growth:.3g}-fold"
        finding = with_evidence(
            finding, **{FIRST_SIGN: {"text": f"step {onset.global_step}: {story}", "global_step": onset.global_step}}
        )
        is_made = finding.kind in VALUE_KINDS and "field" not in finding.evidence
        if is_made and (has_run_off or growth) and self._may_replace(finding):
            return _in_place_of(finding, _began(onset, peak.rate), self._help(onset.global_step))
        return finding

    def _after_jump(self, finding: Finding, trend: Trend) -> Finding | None:
        """Return the finding with the update that blew up the weights, if one did and the loss has yet to show it."""
        state = self._context.reporter.scan()
        if state.suspect_since is None or state.growth < _BEFORE_A_NAN:
            return None
        if any(abs(level.loss) > _BEFORE_A_NAN * trend.size for level in trend.recent):
            return None
        step, grew = state.suspect_since, f"the weights grew {state.growth:.3g}-fold"
        onset = next((level for level in trend.recent if level.global_step == step and state.is_dated), None)
        story = f"{grew} after this step" if onset is None else f"{grew}, at a learning rate of {onset.rate:.3g}"
        finding = with_evidence(finding, **{FIRST_SIGN: {"text": f"step {step}: {story}", "global_step": step}})
        if "field" in finding.evidence or not self._may_replace(finding):
            return finding
        return _in_place_of(
            finding, f"{grew} at some point from step {step} on" if onset is None else _began(onset), self._help(step)
        )

    def _may_replace(self, finding: Finding) -> bool:
        """Return whether a finding may become a `divergence` without losing the options that protect the run."""
        policy = self._policy
        return (
            policy.wants(KIND) and policy.options(KIND) is policy.options(finding.kind) and not policy.ignores(finding)
        )

    def _take(self, entries: Sequence[Entry]) -> None:
        """Add the entries that have not been seen yet to their optimizers' trends."""
        start = next((at + 1 for at, entry in enumerate(entries) if entry is self._last_seen), 0)
        self._last_seen = entries[-1] if entries else self._last_seen
        self._unjudged |= {entry.optimizer for entry in entries[start:] if self._trends[entry.optimizer].add(entry)}

    def _once(self, index: int, finding: Finding | None) -> Iterator[Finding]:
        if finding is not None and not self.has_reported(index) and (index, finding.severity) not in self._reported:
            self._reported.add((index, finding.severity))
            if finding.severity != "info":
                self._signs[index] = finding.evidence[FIRST_SIGN]
            yield finding

    def _judge(self, index: int, *, has_ended: bool) -> Finding | None:
        trend = self._trends[index]
        start, now, blocks = trend.untrained, trend.last(1 if has_ended else 3), len(trend.blocks)
        if self.has_reported(index):
            return None
        times, is_alone = abs(now.loss) / trend.size, len(self._context.host.optimizers) == 1
        if now.loss < 0 and times > _FAR_WITH_WEIGHTS:
            # A likelihood may fall far, but ever more slowly.
            earlier = [trend.last(1, before).loss for before in (blocks // 2, blocks // 4)]
            has_lasted = blocks >= 8 and trend.last(1, _RELAPSE // 2).loss < start.loss - trend.size
            speeds_up = has_lasted and now.loss - earlier[1] <= earlier[1] - earlier[0] < 0
            has_company = is_alone and self._grown(index, trend.first[0].global_step) >= _RUN_AWAY
            is_sure = now.norm > 3 * start.norm and times > (_BEFORE_A_NAN if has_company else _FAR)
            return self._finding(index, now, "keeps falling with no floor", is_sure) if speeds_up else None
        if times > _FAR_WITH_WEIGHTS and blocks >= 3:
            is_far = times > _FAR and (
                self._keeps_growing(trend) or self._grown(index, trend.onset().global_step) >= _RUN_AWAY
            )
            is_sure = is_far or self._has_blown_up(trend) or self._is_ruined(index, now)
            return self._finding(index, now, "has run away", is_sure)
        return self._relapse(index)

    def _has_blown_up(self, trend: Trend) -> bool:
        """Return whether the weights have grown with the loss, faster than a change in the data would cause."""
        return trend.updates <= 5 * BLOCK and bool(self._sudden_growth(5 * BLOCK))

    @staticmethod
    def _keeps_growing(trend: Trend) -> bool:
        """Return whether the loss rose through several orders of magnitude. A new stage or weight makes one jump."""
        points = (*trend.first, *trend.blocks, *trend.recent)
        return len({int(math.log10(point.loss / trend.size)) for point in points if point.loss > 10 * trend.size}) >= 3

    def _relapse(self, index: int) -> Finding | None:
        trend = self._trends[index]
        start, best, half = trend.untrained, trend.best, _RELAPSE // 2
        if best is None or len(trend.blocks) < _RELAPSE + 2 or best.loss > start.loss - 0.3 * abs(start.loss):
            return None
        before, now = trend.last(half, half), trend.last(half)
        if now.global_step <= best.global_step:
            return None  # it has only just fallen, from a plateau
        lost = min(before.loss, now.loss) - best.loss
        if lost < _LOST * (start.loss - best.loss) or now.loss < before.loss - 0.2 * (before.loss - best.loss):
            return None
        # A level that the loss has held is no luck, so a smaller rise from it counts, if the learning rate is up too.
        held = min(trend.last(half, back).loss for back in range(len(trend.blocks) - half + 1))
        is_lifted = now.rate > _RAISED * trend.survived_rate > 0
        is_clear = is_lifted and min(before.loss, now.loss) - held >= _ABOVE_NOISE / 2 * trend.noise
        if lost < _ABOVE_NOISE * trend.noise and not is_clear:
            return None
        # The losses of players that are trained against each other rise and fall in turn.
        is_sure = self._is_ruined(index, now) and (len(self._context.host.optimizers) == 1 or trend.jump is not None)
        what = f"fell to {best.loss:.3g}, and has climbed back to {now.loss:.3g}"
        return self._finding(index, now, what, is_sure) if is_sure or now.loss > start.loss else None

    def _is_ruined(self, index: int, now: Level) -> bool:
        """Return whether the updates have raised the loss: by a rate that the run had not stood, or all at once."""
        trend = self._trends[index]
        onset, rise, best = trend.onset(), trend.rise(), trend.best or trend.untrained
        rate = max([now.rate, *(block.rate for block in trend.blocks if block.global_step >= onset.global_step)])
        if (
            trend.jump is not None
            and trend.jump[0].global_step >= onset.global_step
            and rate >= _JUMPED * trend.jump[1]
        ):
            return True
        if rate > _UNTRIED * trend.survived_rate > 0 and now.loss > trend.untrained.loss:
            return True
        first = [block.loss for block in trend.blocks if block.global_step >= rise.global_step][:4]
        is_abrupt = max(first, default=now.loss) - best.loss >= _ABRUPT * (now.loss - best.loss)
        stood = [block.rate for block in trend.blocks if block.global_step <= onset.global_step - _SOON]
        is_raised = rate > _RAISED * max([trend.survived_rate, *stood]) > 0
        grown = self._grown(index, best.global_step if is_raised else onset.global_step, rise.global_step + _SOON)
        return grown >= _RUN_AWAY and (is_abrupt or is_raised)

    def _never_learnt(self, index: int) -> Finding | None:
        """Return a finding if the loss rose at once and stayed high, as when the rate is too high from the start."""
        trend = self._trends[index]
        if len(trend.blocks) < _RELAPSE or trend.updates < 2 * self._weighed_at or self.has_reported(index):
            return None
        first, best, now = trend.first[0], trend.best, trend.last(_RELAPSE // 2)
        size, at_once = max(abs(first.loss), 1), trend.blocks[0].loss
        is_high = best is not None and min(at_once, best.loss) > 2 * size and now.loss > max(_LEVEL * size, at_once / 2)
        if not is_high or not self._weights_at_start:
            return None
        self._weighed_at = trend.updates
        if not self._weights() > _SUDDEN_GROWTH * self._weights_at_start:
            return None
        what = f"rose at once, and has stayed at about {now.loss:.3g}"
        return self._finding(index, now, what, True, trend.first[1])

    def _weigh_if_high(self, index: int) -> None:
        """Sample the weights at growing intervals while an optimizer's loss is raised. Checkups are too far apart."""
        trend = self._trends[index]
        start, best = trend.untrained.loss, (trend.best or trend.untrained).loss
        is_high = trend.last(1).loss - best > _LOST * max(start - best, _LOST * abs(start))
        self._high_for[index] = (self._high_for[index] + 1) * (is_high and not self.has_reported(index))
        if self._high_for[index].bit_count() == 1 and trend.updates >= self._next_weighing:
            self._next_weighing = trend.updates + self._weighings // 4 * BLOCK  # a noisy loss is often raised
            self._weighings += 1
            self._weigh(trend.recent[-1].global_step + 1)

    def _weigh(self, global_step: int) -> list[float]:
        trainable = {name: p for name, p in self._context.module_index.parameters.items() if p.requires_grad}
        norms = read_norms(list(trainable.values()))[0]
        self._growth.note(global_step, dict(zip(trainable, norms, strict=True)))
        return norms

    def _grown(self, index: int, since: int, until: float = math.inf) -> float:
        """Return how many times an optimizer's matrices have grown between two steps, or its other weights if none."""
        optimizers = self._context.host.optimizers
        held = [p for optimizer in optimizers[index : index + 1] for p in parameters_of(optimizer) if p.requires_grad]
        names = self._context.module_index.names_of([p for p in held if p.ndim > 1] or held)
        return self._growth.since(since, names or self._context.module_index.parameters, until - since)

    def _help(self, onset: int) -> str:
        """Return the advice. If the run diverged from its start, first name a field that is far from standardized."""
        step, first = self._context.step_buffer.latest, next(iter(self._trends.values())).first
        if step is not None and first and onset < first[0].global_step + 3 * BLOCK:
            for name, field in tensor_fields(step.batch).items():
                values = floats_of(field)
                if (
                    values is not None
                    and not values.is_complex()
                    and _RAW < values.detach().float().square().mean().sqrt() < math.inf
                ):
                    size = f"`{name}` has values as large as {float(values.detach().abs().max()):.3g}"
                    return f"{size}: standardize it, to a mean of 0 and a scale of 1; if that is not it, {_HELP}"
        return _HELP

    def _finding(self, index: int, now: Level, what: str, is_sure: bool, onset: Level | None = None) -> Finding:
        trend = self._trends[index]
        onset = onset or trend.onset(rising=now.loss > 0 or now.loss > trend.untrained.loss)
        sign = {"text": f"step {onset.global_step}: {self._story(index, onset, now)}", "global_step": onset.global_step}
        summary = f"the loss {what}: it began at step {onset.global_step}, at a learning rate of {onset.rate:.3g}"
        finding = Finding(
            KIND, "warning" if is_sure else "info", summary, self._help(onset.global_step), "observed", optimizer=index
        )
        finding = (
            finding if is_sure or abs(now.loss) < _FAR_WITH_WEIGHTS * trend.size else as_suspicion(finding, _STEADY)
        )
        finding = dataclasses.replace(finding, epoch=onset.epoch, global_step=onset.global_step)
        return with_ignore_note(with_evidence(finding, **{FIRST_SIGN: sign}))

    def _story(self, index: int, onset: Level, now: Level) -> str:
        trend, sign = self._trends[index], ""
        start, then = trend.untrained, "on resuming" if trend.is_resumed else "at the start"
        if trend.jump is not None and trend.jump[0] == onset:
            sign = f"the learning rate jumped from {trend.jump[1]:.3g} to {onset.rate:.3g} there; "
        elif onset in trend.spikes:
            sign = "after a gradient spike there, "
        before, after = f"{start.rate:.3g}", f"{now.rate:.3g}"
        changes = [
            f"the loss went from {start.loss:.3g} {then} to {now.loss:.3g}",
            f"the gradient norm from {start.norm:.3g} to {now.norm:.3g}",
            *[f"the learning rate from {before} to {after}"] * (before != after and "jumped" not in sign),
        ]
        return sign + words.listing(changes)

    def _weights(self) -> float:
        parameters = [p for p in self._context.module_index.parameters.values() if p.requires_grad]
        return math.hypot(*read_norms(parameters)[0])

    def _sudden_growth(self, within: int = _SUDDEN) -> float:
        """Return the factor by which the weights' norm has grown, if that is large for a run's first steps, or 0."""
        updates, start = max((trend.updates for trend in self._trends.values()), default=0), self._weights_at_start
        if not 0 < updates <= within or not start or not math.isfinite(start):
            return 0
        size = sum(p.numel() for entry in list(self._history.entries)[:1] for p in entry.parameters)
        growth = self._weights() / start if size >= _LEAST_WEIGHTS else 0
        return growth if _SUDDEN_GROWTH < growth < math.inf else 0


def _began(onset: Level, rate: float = 0) -> str:
    return f"it began at step {onset.global_step}, at a learning rate of {onset.rate or rate:.3g}"


def _in_place_of(finding: Finding, began: str, help: str) -> Finding:
    """Turn a finding on a non-finite value into one on divergence: the op that overflowed first is not to blame."""
    kept = {key: value for key, value in finding.evidence.items() if key == FIRST_SIGN}
    return dataclasses.replace(
        with_notes(
            dataclasses.replace(finding, notes=()), f"in the end, at step {finding.global_step}, {finding.summary}"
        ),
        kind=KIND,
        summary=f"training has diverged: {began}",
        help=help,
        certainty="observed",
        origin=None,
        related=(),
        samples=(),
        records=(),
        parameters=(),
        evidence=kept,
    )
