"""The scores of a plain loop's evaluation, read from the variables that its statements assign, and their replay."""

from __future__ import annotations

import builtins
import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_gradguard.frontends.loop import rerun
from lightning_gradguard.frontends.loop.adapter import LoopAdapter
from lightning_gradguard.frontends.loop.block import Block
from lightning_gradguard.frontends.loop.call import ONLY_OURS, Call
from lightning_gradguard.frontends.reloaded_evaluation import ReloadedEvaluation, Scored
from lightning_gradguard.monitor.draws import Draw
from lightning_gradguard.replay import containment
from lightning_gradguard.replay.replayable import Actions
from lightning_gradguard.session import Session
from lightning_gradguard.source.stack import boundary
from lightning_gradguard.support import nested, torch_private
from lightning_gradguard.support.ownership import in_package
from lightning_gradguard.support.patches import Patches
from lightning_gradguard.support.tensors import is_nonfinite, values_of

_MOST_MEMBERS = 16  # of a dict of scores, or of a meter
_MOST_LISTED = 20_000


class Spoiled(NamedTuple):
    """A statement that has evaluated the model and left a non-finite score, with the variables that it names."""

    block: Block
    globals: dict[str, Any]
    variables: dict[str, Any]
    scores: dict[str, Tensor]


def read_scores(block: Block, namespace: dict[str, Any], frame: FrameType | None) -> Spoiled | None:
    """Read what a statement has left among its module's and its frame's variables. Return None if all is finite."""
    own = frame.f_locals if frame is not None and block.in_function else {}
    names = [*block.inputs, *block.results]
    variables = {name: scope[name] for scope in (namespace, own) for name in names if name in scope}
    if sys.version_info < (3, 13) and sys.getrefcount(own) <= ONLY_OURS:
        own.clear()  # or the frame would keep these values after the program has dropped them
    computed = [name for name in block.results if not _is_constant(block.assigned_from.get(name), variables)]
    with torch_private.without_modes():
        scores = dict(_scores_in(variables, computed))
        return Spoiled(block, namespace, variables, scores) if any(map(is_nonfinite, scores.values())) else None


def report_scores(
    session: Session,
    adapter: LoopAdapter,
    spoiled: Spoiled,
    batches: Sequence[Scored],
    in_eval_mode: Sequence[nn.Module],
) -> None:
    """Hand the checks a statement's scores, with the means to run it again on each of its batches."""
    block, variables, call = spoiled.block, spoiled.variables, Call()
    call.block, call.globals = block, spoiled.globals
    # The sums that it has left must not be taken for the cause.
    call.variables = {name: _cleared(value) for name, value in variables.items() if name in block.inputs}
    names = {id(value): name for name, value in variables.items()}
    named = [b._replace(draw=b.draw._replace(name=names.get(id(b.draw.loader), "loader"))) for b in batches]
    data = {name: v for name, v in call.variables.items() if type(v) is Tensor and v.ndim and is_nonfinite(v)}
    with Patches() as patches:
        patches.set(adapter, "beside_step", rerun.with_streams_withheld(call.variables, block))
        score = partial(_score, call, in_eval_mode)
        session.on_evaluation(ReloadedEvaluation(session.context, spoiled.scores, named, score, data=data))


def _is_constant(sources: Sequence[str] | None, variables: dict[str, Any]) -> bool:
    """Return whether a value is made of modules and builtins alone, as is a placeholder such as `-math.inf`."""
    return sources is not None and all(
        type(variables[name]) is ModuleType if name in variables else name in vars(builtins) for name in sources
    )


def _scores_in(variables: dict[str, Any], names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield each number among these variables and their members. A list of numbers counts as their sum."""
    for name in filter(variables.__contains__, names):
        value = variables[name]
        if type(value) is dict:
            members = {f"{name}[{nested.label(key)}]": item for key, item in value.items()}
        else:
            is_plain = issubclass(type(value), nn.Module | list | float)
            members = {} if is_plain else {f"{name}.{k}": v for k, v in nested.attributes_of(value).items()}
        for path, item in {name: value, **(members if len(members) <= _MOST_MEMBERS else {})}.items():
            numbers = item[-_MOST_LISTED:] if type(item) is list else [item]
            if numbers and all(map(_is_number, numbers)):
                tensors = [number.detach() for number in numbers if isinstance(number, Tensor)]
                floats = sum(float(number) for number in numbers if not isinstance(number, Tensor))
                yield path, torch.tensor(floats, device="cpu") + sum(tensors)


def _is_number(value: object) -> bool:
    if type(value) is Tensor:
        return not value.ndim and value.is_floating_point() and values_of(value) is value
    return issubclass(type(value), float | np.floating)


def _cleared(value: Any) -> Any:
    if type(value) is list and value and _is_number(value[-1]):
        return list(map(_cleared, value))
    if not _is_number(value) or math.isfinite(value):
        return value
    return torch.zeros_like(value) if isinstance(value, Tensor) else 0.0


@boundary
def _score(
    call: Call, in_eval_mode: Sequence[nn.Module], name: str, batch: Any, draw: Draw | None, actions: Actions
) -> None:
    """Run a statement again with one batch in its loader. If ``name`` is spoiled again, report what it was made of."""
    assert call.block is not None
    read: list[Tensor] = []
    written: dict[str, Any] = {}

    def noting(original: Any, tensor: Tensor, **kwargs: Any) -> Any:
        is_tracers = in_package(sys._getframe(2).f_code.co_filename, "lightning_gradguard")
        read.extend([tensor] * (not is_tracers and tensor.numel() == 1))
        return original(tensor, **kwargs)

    with Patches() as patches:
        for module in in_eval_mode:  # the program has gone back to training since
            patches.set(module, "training", False)
        patches.set_for_thread(DataLoader, "__iter__", lambda it: iter([batch] * bool(draw and it is draw.loader)))
        patches.set_for_thread(torch.autograd, torch_private.ENGINE_ENTRY, _refuse_training)
        for method in ("item", "__float__", "tolist", "numpy"):
            patches.set_for_thread(Tensor, method, partial(noting, getattr(Tensor, method)))
        variables = rerun.with_streams_withheld(call.variables, call.block) | (batch if draw is None else {})
        with contextlib.suppress(ZeroDivisionError), torch.no_grad():  # by the length of another loader
            rerun.run_block(call, variables, (), written)
    after = variables | written
    with torch_private.without_modes():
        is_spoiled = any(is_nonfinite(v) for path, v in _scores_in(after, call.block.results) if path == name)
        own = [each for _, each in nested.arrays_in([after.get(key) for key in call.block.results])]
    for tensor in (*read, *(each for each in own if _is_number(each))) if is_spoiled else ():
        actions.note_loss(tensor)


def _refuse_training(*args: object, **kwargs: object) -> None:
    containment.end_replay("runs a backward pass")
