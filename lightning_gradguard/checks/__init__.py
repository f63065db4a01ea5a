"""The families of faults. Each check detects its own and explains them; `make_checks` is the one list of them."""

from __future__ import annotations

from lightning_gradguard.checks.data.invalid_input import InvalidInputCheck
from lightning_gradguard.checks.graph.idle_optimizer import IdleOptimizerCheck
from lightning_gradguard.checks.graph.inference import InferenceTensorCheck
from lightning_gradguard.checks.graph.leaf_writes import LeafWriteCheck
from lightning_gradguard.checks.graph.leak import GraphLeakCheck
from lightning_gradguard.checks.graph.loud_cut import LoudCutCheck
from lightning_gradguard.checks.graph.missing_grads import MissingGradCheck
from lightning_gradguard.checks.graph.saved_tensors import SavedTensorCheck
from lightning_gradguard.checks.nonfinite.metrics import MetricRollback
from lightning_gradguard.checks.nonfinite.raised import RaisedByValueCheck
from lightning_gradguard.checks.nonfinite.state import StateCheck
from lightning_gradguard.checks.nonfinite.unguarded import UnguardedUpdateCheck
from lightning_gradguard.checks.nonfinite.validation import ValidationCheck
from lightning_gradguard.checks.nonfinite.values import ValueCheck
from lightning_gradguard.checks.progress.divergence import DivergenceCheck
from lightning_gradguard.checks.progress.eval_mode import EvalModeCheck
from lightning_gradguard.checks.progress.spike import SpikeCheck
from lightning_gradguard.checks.progress.stale import StaleGradientCheck, clears_gradients
from lightning_gradguard.checks.progress.stalled import StalledUpdateCheck
from lightning_gradguard.checks.progress.statistics import StatisticsCheck
from lightning_gradguard.checks.progress.unoptimized import UnoptimizedParamCheck
from lightning_gradguard.checks.progress.zero_gradient import ZeroGradientCheck
from lightning_gradguard.checks.ranks.comm_hooks import CommHookCheck
from lightning_gradguard.checks.ranks.desync import RankDesyncCheck
from lightning_gradguard.checks.ranks.drift import ReplicaDriftCheck
from lightning_gradguard.checks.ranks.reduction_conflict import ReductionConflictCheck
from lightning_gradguard.checks.ranks.unused import DDPUnusedParamCheck
from lightning_gradguard.checks.scaler.collapse import CollapseCheck
from lightning_gradguard.checks.scaler.misuse import GradScalerCheck
from lightning_gradguard.core.adapter import Adapter
from lightning_gradguard.core.check import Check
from lightning_gradguard.core.follower import Follower
from lightning_gradguard.core.responder import Responder
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.kinds import VALUE_KINDS
from lightning_gradguard.monitor.digests import Digests
from lightning_gradguard.options import Policy
from lightning_gradguard.replay.replayer import Replayer


def make_checks(
    adapter: Adapter,
    policy: Policy,
    peers: Communicator,
    replayer: Replayer,
    follower: Follower,
    responder: Responder,
) -> list[Check]:
    """Where several could explain an alarm or an error, the first does."""
    state, cuts = StateCheck(policy, replayer), MissingGradCheck(policy, replayer, follower)
    values = ValueCheck(policy, peers, replayer, follower, state, responder.stop)
    divergence, digests = DivergenceCheck(policy, replayer, responder.history), Digests(adapter.module_index)
    is_whole = not adapter.sharded  # a shard may be empty, or hold a part that is idle
    wants_values = policy.wants(*VALUE_KINDS, "nonfinite_state")
    depths = [guard.log_depth for guard in policy.guards if guard.log_statistics]
    checks: list[tuple[Check, bool]] = [
        (SavedTensorCheck(policy, replayer), policy.wants("inplace_conflict", "graph_freed")),
        (InferenceTensorCheck(replayer), policy.wants("inference_tensor")),
        (ReductionConflictCheck(replayer), policy.wants("reduction_conflict")),
        (LeafWriteCheck(replayer), policy.wants("inplace_conflict")),
        (RaisedByValueCheck(policy, replayer, state, lost_graph=True), wants_values),
        (LoudCutCheck(replayer), policy.wants("graph_cut")),
        (GradScalerCheck(adapter, policy, replayer, follower), True),  # it knows whose scale the gradients carry
        (state, wants_values),
        (CollapseCheck(policy, values), True),  # it counts the scaler's skips
        (values, wants_values),
        (RaisedByValueCheck(policy, replayer, state, lost_graph=False), wants_values),
        (InvalidInputCheck(replayer), policy.wants("invalid_input")),
        (MetricRollback(adapter, replayer.kept), any(guard.action == "skip" for guard in policy.guards)),
        (UnguardedUpdateCheck(adapter, state), policy.wants("nonfinite_state")),
        (SpikeCheck(policy, replayer, divergence), policy.wants("gradient_spike")),
        (divergence, wants_values or policy.wants("divergence", "gradient_spike")),
        (ValidationCheck(policy, peers, replayer), policy.wants("nonfinite_validation")),
        (
            StaleGradientCheck(replayer, follower),
            is_whole and policy.wants("stale_gradient") and (adapter.handles_gradients or clears_gradients(replayer)),
        ),
        (ZeroGradientCheck(policy, replayer, follower), is_whole and policy.wants("zero_gradient")),
        (StalledUpdateCheck(policy, replayer, follower, digests), is_whole and policy.wants("stalled_update")),
        (GraphLeakCheck(replayer), policy.wants("graph_leak")),
        (EvalModeCheck(adapter, replayer, follower), policy.wants("eval_mode_training")),
        (cuts, policy.wants("graph_cut")),
        (IdleOptimizerCheck(replayer, follower, cuts), policy.wants("optimizer_without_gradients")),
        (UnoptimizedParamCheck(adapter, policy, replayer.locator), policy.wants("unoptimized_parameters")),
        (DDPUnusedParamCheck(policy, peers, replayer), adapter.ddp is not None and policy.wants("unused_parameters")),
        (CommHookCheck(adapter), adapter.ddp is not None),
    ]
    statistics = [StatisticsCheck(adapter, max(depths))] if depths else []
    if peers.board is not None and policy.wants("rank_desync"):  # first, since its abort causes the other errors
        checks.insert(0, (RankDesyncCheck(policy, peers, replayer, responder), True))
    if peers.board is not None and policy.wants("replica_drift") and ReplicaDriftCheck.suits(adapter, peers):
        checks.append((ReplicaDriftCheck(policy, peers, replayer, follower, digests, responder.history), True))
    return [check for check, wanted in checks if wanted] + statistics
