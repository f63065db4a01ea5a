"""What a repro stores of the Trainer and its guards."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.frontends.lightning.repro_model import hyperparameters_of
from lightning_gradguard.kinds import INTERNAL, KINDS
from lightning_gradguard.options import Policy
from lightning_gradguard.repro.capture import Settings
from lightning_gradguard.repro.encode import Parcel
from lightning_gradguard.session import Session
from lightning_gradguard.support.ownership import is_a

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def settings_of(trainer: Trainer, session: Session, policy: Policy, finding: Finding) -> Settings:
    scheduled = bool(trainer.lr_scheduler_configs)
    saved = session.attempt("saving the hyperparameters", hyperparameters_of, trainer.lightning_module) or {}
    return Settings(_of_trainer(trainer, session, finding), _of_guard(session, policy, finding), scheduled, saved)


def _of_trainer(trainer: Trainer, session: Session, finding: Finding) -> dict[str, Any]:
    host = session.host
    callbacks = [owner for owner in host.stateful().values() if is_a(owner, "Callback")]
    total = trainer.estimated_stepping_batches
    return {
        "precision": str(trainer.precision_plugin.precision),
        "device": host.device.type,
        "compiled": host.compiled,
        "scaler": None if host.scaler is None else Parcel("").add(host.scaler.state_dict(), "scaler"),
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val,
        "gradient_clip_algorithm": getattr(trainer.gradient_clip_algorithm, "value", None),
        "max_epochs": trainer.max_epochs,
        "max_steps": trainer.max_steps,
        "estimated_stepping_batches": total if math.isfinite(total) else None,
        "distributed": host.ddp is not None or finding.world_size > 1,
        "find_unused_parameters": host.ddp is None or host.ddp.find_unused_parameters or host.ddp.static_graph,
        "callbacks": [{"class": type(c).__name__, "blamed": _is_blamed(c, finding)} for c in callbacks],
    }


def _of_guard(session: Session, policy: Policy, finding: Finding) -> dict[str, Any]:
    rules = [rule for kind in KINDS for rule in policy.options(kind).ignore if rule[0] == kind and rule[1]]
    unwanted = [kind for kind in KINDS if kind != INTERNAL and not policy.wants(kind)]
    return {
        "ignore": [*unwanted, *(f"{kind}:{glob}" for kind, glob in rules)],
        "audit": policy.options("inplace_conflict").audit,
        "spike_factor": Parcel("").add(policy.options("gradient_spike").spike_factor, "spike_factor"),
        "baselines": session.state_dict().get("baselines", {}) if finding.kind == "gradient_spike" else {},
    }


def _is_blamed(callback: object, finding: Finding) -> bool:
    spans = [span for span in (finding.origin, *finding.related) if span is not None]
    methods = [(span, inspect.unwrap(getattr(callback, span.function or "", _is_blamed))) for span in spans]
    return any(getattr(getattr(m, "__code__", None), "co_filename", None) == span.file for span, m in methods)
