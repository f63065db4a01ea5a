"""Silent faults in a plain loop, by both routes, and advice that suits one."""

import re

import pytest

from tests.frontends.loop.launch import run

PROGRAM = """
import torch
from kit import DEVICE, adam, loader, network
from lightning_gradguard import LoopGuard

def evaluate():
    model.eval()  # switch
    with torch.no_grad():
        return model(torch.ones(1, 4, device=DEVICE)).item()

model, data, total, scaler = network(), loader(), 0, torch.amp.GradScaler(DEVICE, init_scale=4.0)
optimizer, extra = adam(model), torch.nn.Linear(1, 1, device=DEVICE)
{guard}
{before}
for epoch in range({epochs}):
    for x, y in data:
        {begin}
        loss = (model(x) - y).square().mean()
        {body}
    {after}
"""
STEP = "optimizer.zero_grad(); loss.backward(); optimizer.step()"
FAULTS = {
    "stale_gradient": {"body": "loss.backward(); optimizer.step()"},
    "graph_leak": {"body": f"{STEP}\n        total += loss  # origin", "epochs": 12},
    "eval_mode_training": {"after": "evaluate()", "epochs": 8},
    "stalled_update": {"before": "optimizer.param_groups[0]['lr'] = 0.0", "epochs": 12},
    "unoptimized_parameters": {"body": f"loss = loss + extra(y).square().mean(); {STEP}"},
    "gradient_spike": {
        "body": f"loss = loss * (1e4 if (epoch, y[0]) == (6, data.dataset[0][1]) else 1); {STEP}",
        "epochs": 9,
    },
    "inference_tensor": {
        "body": "with torch.inference_mode():\n            w = y * 2  # origin\n"
        f"        loss = (loss * w).sum(); {STEP}"
    },
    "scaler_misuse": {
        "body": "optimizer.zero_grad(); scaler.scale(loss).backward()\n        optimizer.step()  # origin"
    },
    None: {"before": "model.eval()\nwith torch.no_grad(): pass", "epochs": 12},
}


@pytest.mark.parametrize("announced", [False, True], ids=["gradguard run", "begin_step"])
@pytest.mark.parametrize("kind", FAULTS)
def test_kind(kind, announced):
    fields = {"before": "", "body": STEP, "after": "", "epochs": 3, "guard": "", "begin": ""} | FAULTS[kind]
    fields |= {"guard": "guard = LoopGuard()", "begin": "guard.begin_step(x, y)"} if announced else {}
    source = PROGRAM.format(**fields).replace("# switch", "# origin" if kind == "eval_mode_training" else "")
    result = run(source, "--fixed", guard=None if announced else ())
    assert result.blamed == ({(kind, "# origin" in source or None)} if kind else set()), result.output
    assert not re.search("Lightning|configure_optimizers|`self\\.", result.output)
