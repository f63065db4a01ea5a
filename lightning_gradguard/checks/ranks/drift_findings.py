"""The finding of `replica_drift`: why two replicas differ, and whether the program may mean them to."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.wording import with_ignore_note, with_statement
from lightning_gradguard.finding import Finding, with_notes
from lightning_gradguard.finding.advice import Advice
from lightning_gradguard.source.program import Program, is_call_of, last_name, names_in
from lightning_gradguard.source.stack import Stack
from lightning_gradguard.support import distributed_private, words
from lightning_gradguard.support.ownership import is_a

KIND = "replica_drift"

_COLLECTIVES = frozenset({"all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "all_gather", "isend", "send"})
_WEIGHTS = frozenset({"parameters", "named_parameters", "state_dict", "param_groups", "weight", "data", "copy_"})
_AVERAGERS = ("average_parameters", "PeriodicModelAverager", "HierarchicalModelAverager")


@dataclass(frozen=True)
class Drift:
    """The differences between two ranks' replicas. Each list has one entry for each rank."""

    ranks: list[int]
    gaps: dict[str, float]  # by parameter: between its norms, relative to the larger
    between: tuple[int, int]  # batches: when they were last seen equal, and first seen apart
    updates: list[int]
    rates: list[Sequence[tuple[int, int, float]]]  # of the recent updates: global step, optimizer, rate
    thawed: bool
    unreduced: Stack | None  # a backward that DDP did not reduce


def finding_for(drift: Drift, context: Context) -> Finding:
    program, (equal, apart), widest = context.program(), drift.between, max(drift.gaps, key=drift.gaps.__getitem__)
    finding = Finding(
        KIND,
        "warning",
        f"{words.counted(len(drift.gaps), 'parameter')} that DDP should keep equal "
        f"{'differs' if len(drift.gaps) == 1 else 'differ'} between ranks {words.listing(drift.ranks)}",
        "look for what changes weights or reduced gradients on some ranks only, or with each rank's own data or "
        "random numbers; and run every backward through DDP, outside `no_sync`",
        "observed",
        parameters=tuple(drift.gaps),
        evidence={"ranks": drift.ranks, "largest gap": drift.gaps[widest]},
        notes=(
            f"they were equal {'after ' + words.counted(equal, 'batch') if equal else 'at the start'}; after "
            f"{words.counted(apart, 'batch')}, the norm of `{widest}` differs by {100 * drift.gaps[widest]:.2g}%",
            "each rank trains a model of its own, and a checkpoint holds only rank 0's",
        ),
    )
    if (intent := _intent(context, program)) is not None:
        return dataclasses.replace(with_notes(finding, f"this may be meant, since {intent}"), severity="info")
    return with_ignore_note(_with_cause(finding, drift, context, program))


def _with_cause(finding: Finding, drift: Drift, context: Context, program: Program) -> Finding:
    def because(note: str, help: str) -> Finding:
        return dataclasses.replace(finding, notes=(note, *finding.notes), help=help)

    if drift.unreduced is not None:
        origin = context.locator.span(drift.unreduced, "DDP does not average the gradients of this backward")
        help: str = Advice(
            "run the forward pass through the DDP wrapper, not the module inside it, and the last one before each step "
            "outside `no_sync`",
            "call `self.manual_backward(loss)`, which tells DDP that a backward is coming",
        )
        return dataclasses.replace(because("their gradients are never averaged", help), origin=origin)
    if drift.thawed:
        found = because(
            "they were frozen when DDP wrapped the model, so it never averages their gradients",
            Advice(
                "leave them trainable until DDP has wrapped the model and freeze them after that, with "
                "`find_unused_parameters=True`; or keep them trainable, and hold their rate at 0",
                "leave them trainable until training has started and freeze them in `on_train_start`, with "
                '`strategy="ddp_find_unused_parameters_true"`; or keep them trainable, and hold their rate at 0',
            ),
        )
        return with_statement(found, program.statements(_thaws), "they are made trainable here")
    if len(set(drift.updates)) > 1:
        help = Advice(
            "let all ranks decide together whether to step, as by an `all_reduce` of the condition",
            "let all ranks decide together whether to step, as with `self.trainer.strategy.reduce_boolean_decision`",
        )
        return because(f"the ranks have taken {words.listing(drift.updates)} optimizer steps", help)
    for (step, index, rate), (*when, other) in zip(*drift.rates, strict=False):
        if when == [step, index] and abs(rate - other) > 0:
            found = because(
                f"the ranks' learning rates differ: {rate:.6g} and {other:.6g} at step {step}",
                Advice(
                    "give the schedule the same input on every rank: `all_reduce` its metric, and step it on all ranks",
                    "give the schedule the same input on every rank: log its metric with `sync_dist=True`, and step it "
                    "on all ranks",
                ),
            )
            return dataclasses.replace(found, optimizer=index)
    return finding


def _thaws(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign) and any(last_name(target) == "requires_grad" for target in node.targets):
        values = [node.value]
    elif isinstance(node, ast.Call) and is_call_of(node, "requires_grad_"):
        values = [*node.args, *(keyword.value for keyword in node.keywords)]
    else:
        return is_call_of(node, "unfreeze", "make_trainable", "unfreeze_and_add_param_group")
    return not any(isinstance(value, ast.Constant) and not value.value for value in values)


def _intent(context: Context, program: Program) -> str | None:
    """Return a reason why the replicas may differ by design, as between the rounds of local SGD, or None."""
    host = context.host
    if host.ddp is not None and distributed_private.has_comm_hook(host.ddp):
        return "DDP has a communication hook"
    if program.mentions(*_AVERAGERS) or any(is_a(each, "PostLocalSGDOptimizer") for each in host.optimizers):
        return "the program has a model averager"
    names = {code.co_name: names_in(code) for code in program.codes}
    reducers = _COLLECTIVES | {function for function, used in names.items() if used & _COLLECTIVES}
    if any(used & reducers and used & _WEIGHTS for used in map(names_in, program.codes)):
        return "the program itself sends weights between the ranks"
    return None
