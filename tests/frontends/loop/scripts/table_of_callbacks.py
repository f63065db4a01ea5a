"""The loop only dispatches to functions in a table, which share a namespace."""

import types

from kit import adam, loader, network, report

KIND = "nonfinite_forward"


def forward(run):
    run.loss = (run.model(run.x) - run.y.log()).square().mean()  # origin


def descend(run):
    run.optimizer.zero_grad()
    run.loss.backward()
    run.optimizer.step()


run = types.SimpleNamespace(model=network())
run.optimizer, stages = adam(run.model), {"forward": forward, "descend": descend}
for run.x, run.y in loader():
    for stage in stages.values():
        stage(run)
report(run.model)
