"""`train_mode_evaluation`: an evaluation draws dropout masks, or moves running statistics."""

from __future__ import annotations

import ast
import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.evaluation import Pass
from lightning_gradguard.checks.roles import Check, Findings
from lightning_gradguard.checks.wording import with_ignore_note, with_statement
from lightning_gradguard.finding import Finding
from lightning_gradguard.gate.update import Update
from lightning_gradguard.replay.step import Step
from lightning_gradguard.source.program import is_call_of, nodes_of
from lightning_gradguard.source.stack import Frame, Stack
from lightning_gradguard.support import devices
from lightning_gradguard.support.nested import arrays_in
from lightning_gradguard.support.ownership import in_package
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import IdentityMap, tensors_in, values_of
from lightning_gradguard.trace.observer import FunctionCall, Observer

KIND = "train_mode_evaluation"

_MAY_DROP = ("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu")
_SCORING = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div", "eq", "ne")
_MOST_NOTED = 8  # layers of each sort
_MOST_COMPARED = 4096  # values of an input


@dataclass(eq=False)
class _Effect:
    """One call that has drawn a dropout mask or, if it has ``statistics``, was to move them."""

    op: str
    stack: Stack
    statistics: Tensor | None
    values: Tensor  # those before the call, or else the first of its input

    @property
    def layer(self) -> nn.Module | None:
        return self.stack.modules[0][1] if self.stack.modules else None


class _Effects(Observer):
    """Records the effects of training mode, and whether the values that they touch are scored or averaged."""

    def __init__(self, *, is_on: bool = True, trained_on: object = None) -> None:
        self.effects: list[_Effect] = []
        self.is_on = is_on
        self._trained_on: IdentityMap[bool] = IdentityMap()  # a score on the step's own batch is no evaluation
        for _, field in arrays_in(trained_on):
            self._trained_on.set(field, True)
        self.is_scored = self.is_sampled = self.trains = False
        self._touched: IdentityMap[bool] = IdentityMap()
        self._state: list[bytes] = []
        self._before: Tensor | None = None

    def before_function(self, call: FunctionCall) -> None:
        self._before = None
        is_watched = "dropout" in call.name or call.name in (*_MAY_DROP, "batch_norm")
        if not (self.is_on and is_watched) or (first := next(tensors_in(call.args), None)) is None:
            return
        if values_of(first) is not first or self._trained_on.get(first) or devices.is_capturing():
            return
        if call.name != "batch_norm":
            self._state, self._before = _random_state(first), first.detach().flatten()[:_MOST_COMPARED].clone()
        elif call.kwargs.get("training") and isinstance(mean := call.args[1], Tensor):
            self._before = mean.clone()

    def after_function(self, call: FunctionCall) -> None:
        name, inputs = call.name.strip("_"), list(tensors_in((call.args, call.kwargs)))
        for result in tensors_in(call.result) if any(map(self._trained_on.get, inputs)) else ():
            self._trained_on.set(result, True)
        if not self.is_on:
            return
        touched = [bool(self._touched.get(tensor)) for tensor in inputs]
        self.trains |= bool(inputs) and name in ("backward", "grad") and _is_pass(call)
        if any(touched):
            is_error = name in ("sub", "rsub") and not all(touched) and inputs[0].shape == inputs[-1].shape
            self.is_scored |= is_error or name in _SCORING or name.endswith("_loss")
            if name in ("std", "var", "std_mean", "var_mean"):  # along the first dimension, unlike a norm layer's
                self.is_sampled |= call.kwargs.get("dim", next(iter(call.args[1:]), None)) in (0, (0,), [0])
        before, self._before = self._before, None
        has_effect = before is not None and (name == "batch_norm" or _random_state(inputs[0]) != self._state)
        if before is not None and has_effect:
            self._note(_Effect(name, Stack.here(modules=True), call.args[1] if name == "batch_norm" else None, before))
        for result in tensors_in(call.result) if has_effect or any(touched) else ():
            self._touched.set(result, True)

    def _note(self, effect: _Effect) -> None:
        alike = [each for each in self.effects if (each.statistics is None) == (effect.statistics is None)]
        if effect.statistics is None and alike and effect.layer is alike[0].layer:
            self.is_sampled |= torch.equal(effect.values, alike[0].values)  # the same input again, for another sample
        self.effects += [effect] * (len(alike) < _MOST_NOTED)


def _is_pass(call: FunctionCall) -> bool:
    """Return whether a call runs a backward pass. Reading `.grad` has the name of `torch.autograd.grad`."""
    return call.name == "backward" or isinstance(call.result, tuple)


def _random_state(near: Tensor) -> list[bytes]:
    states = [torch.get_rng_state(), *(read() for read in devices.rng_readers(near.device).values())]
    return [state.numpy().tobytes() for state in states]


class TrainModeCheck(Check):
    """Follows evaluations, and what the first steps do after their update, for the effects of training mode."""

    name = "the check of the evaluation's mode"

    def __init__(self, context: Context) -> None:
        self._context, self._index, self._locator = context, context.module_index, context.locator
        self._effects: _Effects | None = None
        self._is_declared = self._is_reported = False
        self._switches: list[tuple[nn.Module, Stack]] = []
        self._patches = Patches()

    def begin_step(self, step: Step) -> None:
        self._effects, tracer = None, self._context.follower.tracer
        if tracer is not None and not (self._context.host.automatic or self._is_reported):
            self._effects, self._is_declared = _Effects(is_on=False, trained_on=self._context.follower.batch), False
            tracer.observers.append(self._effects)

    def after_update(self, update: Update) -> None:
        if self._effects is not None:  # what came before this update may have served it
            self._effects.is_on, self._effects.effects, self._effects.is_scored = True, [], False

    def end_batch(self) -> Findings:
        self._effects = self._effects if self._context.follower.has_followed else None
        return self.end_pass()

    def begin_pass(self, evaluation: Pass) -> None:
        if self._is_reported:
            return
        self._effects, self._is_declared, train = _Effects(), evaluation.is_declared, nn.Module.train
        evaluation.tracer.observers.append(self._effects)

        def watched(module: nn.Module, mode: bool = True) -> Any:
            if mode and not module.training:
                self._switches.append((module, Stack.here()))
            return train(module, mode)

        if evaluation.is_whole:
            self._patches.set_for_thread(nn.Module, "train", watched)

    def end_pass(self) -> Findings:
        seen, switches = self._effects, self._switches
        self.reset()
        if seen is None or seen.trains or not (self._is_declared or seen.is_scored):
            return None
        moved = [e for e in seen.effects if e.statistics is not None and not torch.equal(e.statistics, e.values)]
        dropped = [e for e in seen.effects if e.statistics is None and not seen.is_sampled]
        if (effect := next(itertools.filterfalse(self._is_meant, (*moved, *dropped)), None)) is None:
            return None
        self._is_reported = True
        return [with_ignore_note(self._finding_for(effect, switches))]

    def close(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._patches.undo()
        self._effects, self._switches = None, []

    def _is_meant(self, effect: _Effect) -> bool:
        """Return whether dropout is on by a constant at the call, or was switched on alone in a model in eval mode."""
        if (call := _direct_call(effect.stack)) is not None:
            flags = [*call.args[2:3], *(word.value for word in call.keywords if word.arg in ("training", "train"))]
            return "dropout" in effect.op and any(isinstance(flag, ast.Constant) for flag in flags)
        layer, modules = effect.layer, dict(self._index.modules)
        if effect.statistics is not None:
            return getattr(layer, "momentum", 0.1) is None  # they are being estimated afresh
        name = self._index.name_of(layer)
        return name is not None and not getattr(modules.get(name.rpartition(".")[0]), "training", True)

    def _finding_for(self, effect: _Effect, switches: list[tuple[nn.Module, Stack]]) -> Finding:
        layer, name = effect.layer, self._index.name_of(effect.layer)
        what = "draws dropout masks" if effect.statistics is None else "moves running statistics"
        harm = "its scores are noisy, and worse" if effect.statistics is None else "the model learns from its data"
        evidence = {"op": f"`{effect.op}`" + (f", in `{name}`" if name else "")}
        finding = Finding(KIND, "warning", f"an evaluation {what}, so {harm}", "", "observed", evidence=evidence)

        def at(stack: Stack, label: str, help: str) -> Finding:
            return dataclasses.replace(finding, origin=self._locator.span(stack, label), help=help)

        if _direct_call(effect.stack) is not None:
            flag = "dropout_p=p if self.training else 0" if "attention" in effect.op else "training=self.training"
            return at(effect.stack, "this does so whatever the mode", f"pass `{flag}`, from a registered module")
        if name is None:
            help = "build the layer in `__init__`, and keep it as an attribute or in an `nn.ModuleList`"
            return at(effect.stack, "`eval()` does not reach this layer", help)
        if stack := next((stack for module, stack in switches if layer in list(module.modules())), None):
            return at(stack, "this switches training mode on", "keep dropout and norm layers in eval mode for it")
        help = "call `eval()` before the evaluation, and `train()` after it"
        if self._is_declared and self._context.host.is_lightning:  # which has called `eval()`
            calls = self._context.program().statements(_switches_on)
            return with_statement(dataclasses.replace(finding, help=help), calls, "this switches training mode on")
        outside = effect.stack.outside(self._outermost_call(effect.stack))
        return at(outside, "this runs the model in training mode", help)

    def _outermost_call(self, stack: Stack) -> int:
        """Return the depth of the frame that has called the outermost module."""
        depths = [at for at, frame in enumerate(stack.frames) if frame.code.co_name == "forward"]
        return max(depths, default=-1) + 1


def _direct_call(stack: Stack) -> ast.Call | None:
    """Return the call of torch's function if code outside torch has made it, and not one of torch's layers."""
    callers = (f for f in stack.frames if not in_package(f.code.co_filename, "lightning_gradguard"))
    frame = next((f for f in callers if not f.code.co_filename.endswith(("functional.py", "overrides.py"))), None)
    return None if frame is None or in_package(frame.code.co_filename, "torch") else _call_at(frame)


def _call_at(frame: Frame) -> ast.Call:
    _, line, _, column = frame.position
    calls = (n for n in nodes_of(frame.code) if isinstance(n, ast.Call))
    unknown = ast.Call(ast.Name("call"), [], [])
    return next((call for call in calls if (call.end_lineno, call.end_col_offset) == (line, column)), unknown)


def _switches_on(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and is_call_of(node, "train") and isinstance(node.func, ast.Attribute)):
        return False
    return all(isinstance(argument, ast.Constant) and argument.value is True for argument in node.args)
