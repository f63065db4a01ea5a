"""The findings of `scaler_misuse`, one for each way to break the loss scaler's protocol."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_gradguard.finding import Certainty, Finding, Severity, Span
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.source.stack import Locator, Stack
from lightning_gradguard.trace.gradients import Clip

_IN_HOOK = (
    "in `on_before_optimizer_step`, where Lightning has already unscaled them (if the optimizer is fused, call "
    "`unscale_` there first)"
)
_REMOVE_UNSCALE = f"remove this `unscale_`, and read or clip the gradients {_IN_HOOK}"  # for Lightning's scaler


class Misuse:
    """Builds the findings about one optimizer. A ``factor`` is the applied gradient divided by the true one."""

    def __init__(self, locator: Locator, index: int | None, scale: float | None) -> None:
        self._locator, self._index, self._scale = locator, index, scale

    def bypassed_scaling(self, backward: Stack, severity: Severity) -> Finding:
        return self._finding(
            severity,
            "a backward bypassed the loss scaler",
            Advice(
                "call `scaler.scale(loss).backward()`",
                "call `self.manual_backward(loss)`, or `scaler.scale(loss).backward()` with a scaler of your own",
            ),
            self._locator.span(backward, "these gradients are never scaled, yet the step divides them by the scale"),
            factor=1 / self._scale if self._scale else None,
            certainty="reproduced",
        )

    def raw_step(self, step: Stack, backward: Stack | None) -> Finding:
        return self._finding(
            "error",
            "an optimizer steps on gradients that are still scaled",
            Advice(
                "call `scaler.step(optimizer)` and `scaler.update()`",
                "step the optimizer that `self.optimizers()` returns, not the one inside it; with a scaler of your "
                "own, call `scaler.step(optimizer)` and `scaler.update()`",
            ),
            self._locator.span(step, "this step neither unscales nor skips an overflow"),
            related=self._locator.related(backward, "the loss is scaled here", "backward"),
            factor=self._scale,
        )

    def clipped_while_scaled(self, clip: Clip) -> Finding:
        limit = f"{clip.limit:g}" + (f", which is {clip.limit / self._scale:.3g} once unscaled" if self._scale else "")
        return self._finding(
            "warning",
            "gradients are clipped while they still carry the loss scale",
            Advice(
                "clip them after `scaler.unscale_(optimizer)`",
                f"clip them {_IN_HOOK}; with a scaler of your own, call `scaler.unscale_(optimizer)` first",
            ),
            self._locator.span(clip.stack, f"this limits the scaled gradients to {limit}"),
            factor=1 / self._scale if self._scale else None,
            certainty="reproduced",
            bound="up to ",
        )

    def unscaled_twice(self, sites: Sequence[Stack], own: Stack | None, *, raised: bool) -> Finding:
        """Build the finding on a double `unscale_` of Lightning's scaler. ``own`` is the user's own call."""
        others = [site for site in sites if site is not own]
        return self._finding(
            "error" if raised else "warning",
            "an optimizer's gradients are unscaled twice",
            _REMOVE_UNSCALE,
            self._locator.span(own, "this unscales them, and so does the step"),
            related=self._locator.related(others[0], "they are also unscaled here", "unscale") if others else (),
            factor=None if raised or not self._scale else 1 / self._scale,
        )

    def unscaled_again(self, second: Stack, first: Stack) -> Finding:
        return self._finding(
            "error",
            "an optimizer's gradients are unscaled twice",
            "remove this `unscale_`: the first one serves for all reading and clipping until the step",
            self._locator.span(second, "this unscales them a second time"),
            related=self._locator.related(first, "they were unscaled here", "unscale"),
        )

    def unscaled_by_another_name(self, unscale: Stack | None) -> Finding:
        return self._finding(
            "warning",
            "an optimizer's gradients are unscaled twice",
            "give `unscale_` and `scaler.step` the same object: the scaler takes a framework's wrapper and the "
            "optimizer inside it for two optimizers",
            self._locator.span(unscale, "this unscales them, and so does the step"),
            factor=1 / self._scale if self._scale else None,
        )

    def unscaled_too_early(self, unscale: Stack, later: Stack, *, by_lightning: bool, raised: bool) -> Finding:
        once = (
            "call `unscale_` only after the last backward before a step, and clip there; where a step is skipped, "
            "call `scaler.update()` and `zero_grad`"
        )
        return self._left_open(
            "gradients are unscaled while they still accumulate",
            _REMOVE_UNSCALE if by_lightning else once,
            self._locator.span(unscale, "a later backward adds scaled gradients to those that this has unscaled"),
            later,
            raised,
        )

    def update_skipped(self, unscale: Stack, later: Stack, *, raised: bool) -> Finding:
        return self._left_open(
            "a step was skipped after `unscale_`, and `scaler.update()` with it",
            "call `scaler.update()` also where the step is skipped, be it by a condition, a `return` or an `except`",
            self._locator.span(unscale, "these gradients were dropped, with no step and no update"),
            later,
            raised,
        )

    def step_left_unfinished(self, step: Stack, later: Stack, *, raised: bool) -> Finding:
        return self._left_open(
            "an earlier step unscaled its gradients and never reached `scaler.update()`",
            "let exceptions from the step and its hooks through, or call `scaler.update()` after catching one",
            self._locator.span(step, "this step was abandoned after unscaling"),
            later,
            raised,
        )

    def _left_open(self, summary: str, help: str, origin: Span | None, later: Stack, raised: bool) -> Finding:
        """Build a finding on a missing `update()`, after which the scaler refuses `unscale_` and omits its own."""
        label = "the scaler refuses this call" if raised else "this step takes the new gradients for unscaled"
        return self._finding(
            "error" if raised else "warning",
            summary,
            help,
            origin,
            related=tuple(
                span
                for span in self._locator.related(later, label, "failed" if raised else "step")
                if origin is None or (span.file, span.line) != (origin.file, origin.line)
            ),
            factor=None if raised else self._scale,
            bound="up to ",
        )

    def update_missing(self, step: Stack, refused: Stack) -> Finding:
        return self._left_open(
            "`scaler.step` is not followed by `scaler.update()`",
            "call `scaler.update()` after this step; if several optimizers share a backward, after the last of them",
            self._locator.span(step, "no update came between this step and the next gradients"),
            refused,
            True,
        )

    def unscaled_after_step(self, unscale: Stack, step: Stack) -> Finding:
        return self._finding(
            "error",
            "`unscale_` is called after the optimizer's step",
            "remove this `unscale_`: `scaler.step` has unscaled the gradients already",
            self._locator.span(unscale, "this comes between the step and the update"),
            related=self._locator.related(step, "the optimizer stepped here", "step"),
        )

    def step_repeated(self, step: Stack, earlier: Stack) -> Finding:
        return self._finding(
            "error",
            "an optimizer steps twice with no `scaler.update()` between",
            "remove this step, or put `scaler.update()`, `zero_grad` and a new backward before it",
            self._locator.span(step, "the scaler refuses a second step"),
            related=self._locator.related(earlier, "the optimizer stepped here", "step"),
        )

    def stepped_twice(self, step: Stack, earlier: Stack) -> Finding:
        return self._finding(
            "warning",
            "an optimizer steps again on gradients that were already unscaled",
            "run a new backward before each step, and call `zero_grad` after it",
            self._locator.span(step, "this step divides them by the scale a second time"),
            related=self._locator.related(earlier, "they were used here", "step"),
            factor=1 / self._scale if self._scale else None,
        )

    def scale_changed(self, backward: Stack, before: float, update: Stack, step: Stack) -> Finding:
        assert self._scale
        return self._finding(
            "warning",
            f"the loss scale changed from {before:g} to {self._scale:g} between a backward and its step",
            Advice(
                "call `scaler.update()` once, after every optimizer has stepped, or put all parameters in one "
                "optimizer with several groups",
                "Lightning updates the scale after every optimizer's step: let each backward be followed by its own "
                "step, or put all parameters in one optimizer with several groups",
            ),
            self._locator.span(update, "this updates the scale"),
            related=(
                *self._locator.related(backward, f"these gradients were scaled by {before:g}", "backward"),
                *self._locator.related(step, f"this step divides them by {self._scale:g}", "step"),
            ),
            factor=before / self._scale,
        )

    def update_without_step(self, update: Stack, earlier: Stack | None) -> Finding:
        return self._finding(
            "error",
            "`scaler.update()` is called with no step since the last update",
            Advice(
                "update only after `scaler.step`",
                "remove this call: Lightning's `optimizer.step()` updates the scaler itself; with a scaler of your "
                "own, update only after `scaler.step`",
            ),
            self._locator.span(update, "no optimizer has stepped since the last update"),
            related=self._locator.related(earlier, "the scaler was last updated here", "update"),
        )

    def half_weights(self, names: Sequence[str], severity: Severity) -> Finding:
        return Finding(
            "scaler_misuse",
            severity,
            "trainable parameters are in fp16, whose gradients a scaler cannot unscale",
            "keep what trains in fp32 (`p.data = p.data.float()`) and cast only frozen weights to half; "
            "autocast runs the ops in fp16 either way",
            "observed",
            optimizer=self._index,
            parameters=tuple(names),
        )

    def _finding(
        self,
        severity: Severity,
        summary: str,
        help: str,
        origin: Span | None,
        *,
        related: tuple[Span, ...] = (),
        factor: float | None = None,
        certainty: Certainty = "observed",
        bound: str = "",
    ) -> Finding:
        evidence: dict[str, object] = {"scale": self._scale}
        if factor:
            size = f"{factor:g} times too large" if factor > 1 else f"{1 / factor:g} times too small"
            evidence |= {"factor": factor, "effect": f"the gradient that reaches the optimizer is {bound}{size}"}
        return Finding(
            "scaler_misuse",
            severity,
            summary,
            help,
            certainty,
            origin=origin,
            related=related,
            optimizer=self._index,
            evidence=evidence,
        )
