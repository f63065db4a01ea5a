"""The code that detects and explains each kind of fault, a subpackage for each family. `make_parts` lists it all."""

from __future__ import annotations

from lightning_gradguard.checks.context import Context
from lightning_gradguard.checks.data.failed_kernel import FailedKernel
from lightning_gradguard.checks.data.invalid_input import InvalidInput
from lightning_gradguard.checks.data.odd_batch import OddBatchCheck
from lightning_gradguard.checks.data.overlap import OverlapCheck
from lightning_gradguard.checks.data.unreadable import UnreadableRecord
from lightning_gradguard.checks.graph.idle_optimizer import IdleOptimizerCheck
from lightning_gradguard.checks.graph.inference import InferenceTensor
from lightning_gradguard.checks.graph.leaf_writes import LeafWrite
from lightning_gradguard.checks.graph.leak import GraphLeakCheck
from lightning_gradguard.checks.graph.loud_cut import LoudCut
from lightning_gradguard.checks.graph.missing_grads import MissingGradCheck
from lightning_gradguard.checks.graph.saved_tensors import SavedTensorCheck
from lightning_gradguard.checks.nonfinite.dropped import DroppedLossCheck
from lightning_gradguard.checks.nonfinite.metrics import MetricRestorer
from lightning_gradguard.checks.nonfinite.raised import RaisedByValue
from lightning_gradguard.checks.nonfinite.state import StateRule
from lightning_gradguard.checks.nonfinite.unguarded import UnguardedUpdateCheck
from lightning_gradguard.checks.nonfinite.validation import ValidationCheck
from lightning_gradguard.checks.nonfinite.values import ValueRule
from lightning_gradguard.checks.progress.divergence import DivergenceCheck
from lightning_gradguard.checks.progress.eval_mode import EvalModeCheck
from lightning_gradguard.checks.progress.schedule import ScheduleCheck
from lightning_gradguard.checks.progress.spike import SpikeRule
from lightning_gradguard.checks.progress.stale import StaleGradientCheck, clears_gradients
from lightning_gradguard.checks.progress.stalled import StalledUpdateCheck
from lightning_gradguard.checks.progress.statistics import StatisticsLog
from lightning_gradguard.checks.progress.unoptimized import UnoptimizedParamCheck
from lightning_gradguard.checks.progress.zero_gradient import ZeroGradientCheck
from lightning_gradguard.checks.ranks.comm_hooks import CommHookState
from lightning_gradguard.checks.ranks.desync import RankDesyncCheck
from lightning_gradguard.checks.ranks.drift import ReplicaDriftCheck
from lightning_gradguard.checks.ranks.duplicates import DuplicateDataCheck
from lightning_gradguard.checks.ranks.reduction_conflict import ReductionConflict
from lightning_gradguard.checks.ranks.stop_request import StopRequestRule
from lightning_gradguard.checks.ranks.unused import DDPUnusedParamCheck
from lightning_gradguard.checks.rewind.check import RewindCheck
from lightning_gradguard.checks.scaler.collapse import CollapseRule
from lightning_gradguard.checks.scaler.events import ScalerEvents
from lightning_gradguard.checks.scaler.misuse import GradScalerCheck
from lightning_gradguard.checks.usage.loss_inputs import LossInputCheck
from lightning_gradguard.checks.usage.resume import ResumeCheck
from lightning_gradguard.checks.usage.train_mode import TrainModeCheck
from lightning_gradguard.gate.roles import Part
from lightning_gradguard.kinds import NONFINITE_KINDS


def make_parts(context: Context, scalers: ScalerEvents) -> list[Part]:
    """Build the rules, checks, explainers and restorers of one fit. Where several could answer, the first does."""
    host, guards, wants = context.host, context.policy.guards, context.policy.wants
    state, cuts, divergence = StateRule(context), MissingGradCheck(context), DivergenceCheck(context)
    values, wants_values = ValueRule(context, state), wants(*NONFINITE_KINDS)
    dropped = DroppedLossCheck(context)
    is_whole = not host.sharded  # a shard may be empty, or hold a part that is idle
    depths = [guard.log_depth for guard in guards if guard.log_statistics]
    parts = [
        # First, since its abort causes the other errors.
        wants("rank_desync") and context.peers.board is not None and RankDesyncCheck(context),
        wants("inplace_conflict", "graph_freed") and SavedTensorCheck(context),
        wants("inference_tensor") and InferenceTensor(context),
        wants("reduction_conflict") and ReductionConflict(context),
        wants("inplace_conflict") and LeafWrite(context),
        wants_values and RaisedByValue(context, state, lost_graph=True),
        wants("graph_cut") and LoudCut(context),
        GradScalerCheck(context, scalers),  # always needed: its ledger tells which scale the gradients carry
        wants_values and state,
        CollapseRule(context, values),  # always needed: it counts the scaler's skips
        wants_values and values,
        wants_values and RaisedByValue(context, state, lost_graph=False),
        wants("invalid_input") and InvalidInput(context),
        wants("invalid_input") and FailedKernel(context),
        wants("odd_batch") and UnreadableRecord(context),
        wants("odd_batch") and OddBatchCheck(context),
        any(guard.action == "skip" for guard in guards) and MetricRestorer(context),
        wants("nonfinite_state") and UnguardedUpdateCheck(context, state),
        wants_values and dropped,
        wants("gradient_spike") and SpikeRule(context, divergence),
        (wants_values or wants("divergence", "gradient_spike")) and divergence,
        wants("nonfinite_validation") and ValidationCheck(context),
        is_whole
        and wants("stale_gradient")
        and (host.handles_gradients or clears_gradients(context))
        and StaleGradientCheck(context),
        is_whole and wants("zero_gradient") and ZeroGradientCheck(context, dropped),
        wants("stalled_update") and StalledUpdateCheck(context),
        wants("stalled_update") and ScheduleCheck(context),
        wants("loss_input_mismatch") and LossInputCheck(context),
        wants("train_mode_evaluation") and TrainModeCheck(context),
        wants("validation_overlap") and OverlapCheck(context),
        is_whole and wants("resume_mismatch") and ResumeCheck(context),
        wants("duplicate_data") and DuplicateDataCheck.suits(context) and DuplicateDataCheck(context),
        wants("graph_leak") and GraphLeakCheck(context),
        wants("eval_mode_training") and EvalModeCheck(context),
        wants("graph_cut") and cuts,
        wants("optimizer_without_gradients") and IdleOptimizerCheck(context, cuts),
        wants("unoptimized_parameters") and UnoptimizedParamCheck(context),
        host.ddp is not None and wants("unused_parameters") and DDPUnusedParamCheck(context),
        host.ddp is not None and CommHookState(context),
        wants("replica_drift") and ReplicaDriftCheck.suits(context) and ReplicaDriftCheck(context),
        StopRequestRule.suits(context) and StopRequestRule(context),
        context.policy.rewinds and RewindCheck(context),
        bool(depths) and StatisticsLog(context, max(depths)),
    ]
    return [part for part in parts if isinstance(part, Part)]
