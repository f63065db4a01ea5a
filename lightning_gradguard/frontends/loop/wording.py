"""The checks' advice, where it speaks of Lightning, in the terms of a plain loop."""

from __future__ import annotations

import dataclasses

from lightning_gradguard.finding import Finding

PHRASES = {
    "; on a single device, you may also return None": "; on a single device, you may also skip its backward",
    "move the write to `on_train_batch_end`": "move the write to after the update",
    ", which Lightning calls itself": ", which a library calls itself",
    "`trainer.validate`, `test` and `predict` run in inference mode, unless the Trainer has `inference_mode=False`": (
        "a library's evaluation or generation may run in inference mode"
    ),
    "`self.all_gather(x, sync_grads=True)`, or ": "",
    "toggle their optimizer first": "call `requires_grad_(True)` on them first",
    "toggle this optimizer, not another, before its forward pass, and untoggle each one after its step": (
        "call `requires_grad_(True)` on this optimizer's parameters before its forward pass"
    ),
    "`self.manual_backward(loss)`, or `scaler.scale(loss).backward()` with a scaler of your own": (
        "`scaler.scale(loss).backward()`"
    ),
    "`self.manual_backward(loss)`": "`loss.backward()`",
    "one of the Trainer's optimizers": "an optimizer",
    "`gradient_clip_val`": "`clip_grad_norm_`",
    "before `configure_optimizers`, in `__init__` or `setup`,": "before the optimizer is built,",
    "add them in `configure_optimizers`": "give them to an optimizer",
    '`precision="bf16-mixed"`': "`torch.autocast`",
    '`strategy="ddp_find_unused_parameters_true"`': "DDP's `find_unused_parameters=True`",
    "`DDPStrategy(static_graph=True)`": "DDP's `static_graph=True`",
    "in `on_before_optimizer_step`, where Lightning has already unscaled them (if the optimizer is fused, call "
    "`unscale_` there first)": "after `scaler.unscale_(optimizer)`",
    "step the optimizer that `self.optimizers()` returns, not the one inside it; with a scaler of your own, ": "",
    "; with a scaler of your own, call `scaler.unscale_(optimizer)` first": "",
    "Lightning's wrapper": "a framework's wrapper",
    "Lightning updates the scale after every optimizer's step: let each backward be followed by its own step, ": (
        "call `scaler.update()` once, after every optimizer has stepped, "
    ),
    "remove this call: Lightning's `optimizer.step()` updates the scaler itself; with a scaler of your own, ": "",
}


def reworded(finding: Finding) -> Finding:
    return dataclasses.replace(finding, help=_plain(finding.help), notes=tuple(map(_plain, finding.notes)))


def _plain(text: str) -> str:
    for phrase, replacement in PHRASES.items():
        text = text.replace(phrase, replacement)
    return text
