"""`loss_input_mismatch`: a loss is given the wrong thing, such as probabilities for logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.evaluation import Pass
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note
from lightning_gradguard.finding import Finding
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support.devices import is_capturing
from lightning_gradguard.support.tensors import IdentityMap, notation, tensors_in, values_of
from lightning_gradguard.trace.broadcasts import RESHAPING, Broadcasts
from lightning_gradguard.trace.observer import FunctionCall, Observer
from lightning_gradguard.trace.tracer import Tracer

KIND = "loss_input_mismatch"

Meaning = Literal["raw scores", "probabilities", "log-probabilities"]

_FIRST_FOLLOWED = 2  # steps; one more follows each checkup, since a term may start late
_MAKERS: dict[str, Meaning] = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"), "raw scores"),
    **dict.fromkeys(("softmax", "sigmoid", "special_expit", "special_softmax"), "probabilities"),
    **dict.fromkeys(("log_softmax", "special_log_softmax"), "log-probabilities"),
}
_KEEPING = (*RESHAPING, "cat", "stack", "mean", "clamp", "interpolate", "adaptive_avg_pool2d")
_KEEPING_RAW = ("relu", "leaky_relu", "gelu", "tanh", "dropout", "batch_norm", "max_pool2d", "avg_pool2d")
_WANT_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
_WANT_LOGARITHMS = ("nll_loss", "kl_div", "ctc_loss")
_CLOSE = 0.05  # to 1, for a sum of probabilities in bf16


class _Made(NamedTuple):
    """What a tensor's values mean, by the op that made them."""

    meaning: Meaning
    op: str
    stack: Stack | None = None
    squashed: _Made | None = None  # the op's input, if that held probabilities already
    features: tuple[int, int, int, int] | None = None  # a layer's output: its address, size, width, and their stride


class _Mismatch(NamedTuple):
    """One call of a loss with the wrong input."""

    summary: str
    help: str
    loss: Stack
    given: str
    maker: _Made | None = None  # if that op is to blame
    scores: _Made | None = None  # no fault if the step normalizes these by hand


class _Meanings(Observer):
    """Follows what values mean from the op that makes them, through ops that keep it, into torch's losses."""

    def __init__(self) -> None:
        self._made: IdentityMap[_Made | None] = IdentityMap()
        self._normalized: list[_Made] = []
        self._mismatches: list[_Mismatch] = []

    def mismatches(self) -> list[_Mismatch]:
        return [each for each in self._mismatches if not any(each.scores is made for made in self._normalized)]

    def after_function(self, call: FunctionCall) -> None:
        name, inputs = call.name.strip("_"), list(tensors_in((call.args, call.kwargs)))
        if not inputs or inputs[0].is_nested:
            return
        source = self._made.get(inputs[0])
        if name in (*_WANT_LOGITS, *_WANT_LOGARITHMS, "binary_cross_entropy"):
            if len(inputs) > 1 and values_of(inputs[0]) is inputs[0] and not is_capturing():
                self._mismatches += list(self._judge(name, inputs[0].detach(), inputs[1].detach(), call, source))[:1]
        elif name in ("logsumexp", "exp") and source is not None:
            self._normalized.append(source)
        if name == "setitem":
            self._made.set(inputs[0], None)
        elif isinstance(result := call.result, Tensor):
            self._made.set(result, self._meaning_of(name, inputs, result, source))

    def _meaning_of(self, name: str, inputs: list[Tensor], result: Tensor, source: _Made | None) -> _Made | None:
        if (meaning := _MAKERS.get(name)) == "raw scores":
            axis, is_dense = -1 if name == "linear" else 1, result.ndim > 2 and values_of(result) is result
            features = (
                (result.data_ptr(), result.numel(), result.shape[axis], result.stride(axis)) if is_dense else None
            )
            return _Made("raw scores", name, features=features)
        if meaning is not None:
            squashed = source if source is not None and source.meaning == "probabilities" else None
            return _Made(meaning, name.removeprefix("special_"), Stack.here(modules=True), squashed)
        if source is None or not (name in _KEEPING or (name in _KEEPING_RAW and source.meaning == "raw scores")):
            return None
        others = map(self._made.get, inputs if name in ("cat", "stack") else ())
        return source if all(other is not None and other.meaning == source.meaning for other in others) else None

    def _judge(
        self, loss: str, given: Tensor, target: Tensor, call: FunctionCall, made: _Made | None
    ) -> Iterator[_Mismatch]:
        def mismatch(summary: str, help: str, **more: Any) -> _Mismatch:
            text = f"{notation(given)}, from {float(given.min()):.3g} to {float(given.max()):.3g}"
            return _Mismatch(f"`{loss}` {summary}", help, Stack.here(modules=True), text, **more)

        if not given.numel():
            return
        meaning = made and made.meaning
        if loss in _WANT_LOGITS and made and meaning == "probabilities" and 0 <= given.min() <= given.max() <= 1:
            help = f"leave the `{made.op}` out in training, since the loss applies its own"
            yield mismatch(f"wants logits, and is given the output of `{made.op}`", help, maker=made)
        if loss not in _WANT_LOGITS and made and made.squashed:
            twice = f"is given values that have been through `{made.squashed.op}` and then `{made.op}`"
            yield mismatch(twice, f"leave out the first `{made.squashed.op}`", maker=made.squashed)
        # With no reduction, `nll_loss` is a common way to pick each row's value for its class.
        is_picking = loss == "nll_loss" and call.kwargs.get("reduction") == "none"
        if loss in _WANT_LOGARITHMS and made and meaning != "log-probabilities" and not is_picking and given.max() > 0:
            blame = {"scores": made} if meaning == "raw scores" else {"maker": made}
            help = "give it `log_softmax` of the raw scores" + ", or use `cross_entropy`" * (loss == "nll_loss")
            yield mismatch(f"wants log-probabilities, and is given {meaning}", help, **blame)
        is_distribution = target.shape == given.shape and loss in ("cross_entropy", "kl_div")
        aim = self._made.get(next(iter(list(tensors_in((call.args, call.kwargs)))[1:]))) if is_distribution else None
        wanted = "log-probabilities" if call.kwargs.get("log_target") else "probabilities"
        if aim and aim.meaning != wanted and (target.max() > 0 if call.kwargs.get("log_target") else target.min() < 0):
            help = f"give it `{'log_softmax' if call.kwargs.get('log_target') else 'softmax'}` of the raw scores"
            yield mismatch(f"wants {wanted} as its target, and is given {aim.meaning}", help)
        if loss in ("cross_entropy", "nll_loss") and given.ndim > 1:
            help = "move the classes to dimension 1 with `movedim` or `permute`; `view` and `reshape` do not move them"
            if made and made.features and _has_other_features(given, *made.features):
                yield mismatch(f"reads classes along dimension 1, and those of `{made.op}` lie along another", help)
            if is_distribution and (axis := _other_axis(target)) is not None:
                yield mismatch(f"reads classes along dimension 1, and its target's lie along dimension {axis}", help)
            is_logarithm = loss == "nll_loss" and meaning == "log-probabilities"
            if is_logarithm and (axis := _other_axis(given.float().exp())) is not None:
                summary = f"reads classes along dimension 1, and `log_softmax` has run along dimension {axis}"
                yield mismatch(summary, "normalize along the classes, and put those in dimension 1", maker=made)


def _has_other_features(given: Tensor, address: int, size: int, width: int, stride: int) -> bool:
    """Return whether a view of a layer's whole output has the layer's width in dimension 1, but other values there."""
    return (given.data_ptr(), given.numel(), given.shape[1]) == (address, size, width) and (
        width > 1 and given.stride(1) != stride
    )


def _other_axis(probabilities: Tensor) -> int | None:
    """Return the dimension along which values sum to 1, if that is not dimension 1."""
    sizes = probabilities.shape
    axes = [at for at, size in enumerate(sizes) if size > 1 and (probabilities.sum(at) - 1).abs().max() < _CLOSE]
    return axes[0] if axes and 1 not in axes and sizes[1] > 1 else None


class LossInputCheck(Check):
    """Follows the first steps, one after each checkup and a validation batch, and judges their losses' inputs."""

    name, always_watches = "the check of the losses' inputs", True

    def __init__(self, context: Context) -> None:
        self._context, self._follower, self._locator = context, context.follower, context.locator
        self._left = _FIRST_FOLLOWED
        self._observers: tuple[_Meanings, Broadcasts] | None = None

    def begin_step(self, step: Step) -> None:
        if self._left:
            self._left -= 1
            self._observe(self._follower.request(), self._follower.batch)

    def end_batch(self) -> Findings:
        self.watching = bool(self._left)
        self._observers = self._observers if self._follower.has_followed else None
        return self.end_pass()

    def checkup(self, batches: int) -> None:
        self._left, self.watching = max(self._left, 1), True

    def begin_pass(self, evaluation: Pass) -> None:
        if evaluation.is_whole:
            self._observe(evaluation.tracer, evaluation.batch)

    def end_pass(self) -> Findings:
        observers, self._observers = self._observers, None
        return None if observers is None else list(map(with_ignore_note, self._findings(*observers)))

    def _observe(self, tracer: Tracer | None, batch: object) -> None:
        self._observers = None if tracer is None else (_Meanings(), Broadcasts(batch))
        if tracer is not None:
            tracer.observers += self._observers or ()

    def _findings(self, meanings: _Meanings, broadcasts: Broadcasts) -> Iterator[Finding]:
        for each in meanings.mismatches():
            finding = Finding(KIND, "warning", each.summary, each.help, "observed", evidence={"input": each.given})
            at_loss = self._locator.span(each.loss, "this is the loss")
            at_maker = each.maker and self._locator.span(
                each.maker.stack, "this makes the loss's input", op=each.maker.op
            )
            related = self._locator.related(each.loss, "and this is the loss", "loss") if at_maker else ()
            yield dataclasses.replace(finding, origin=at_maker or at_loss, related=related)
        for pairs in broadcasts.accidents()[:1]:
            yield Finding(
                KIND,
                "warning",
                f"{pairs.operands} are broadcast to {pairs.result}, so that every row is paired with every other",
                "give both the same shape, with `squeeze` or `unsqueeze`",
                "observed",
                origin=self._locator.span(pairs.stack, "this makes the pairs, which are then summed up", op=pairs.op),
            )
