"""The training loop is a generator, driven by another loop."""

import sys

import torch

from kit import adam, loader, network, report

KIND = "nonfinite_forward"


def steps(model, optimizer, batches):
    for x, y in batches:
        loss: torch.Tensor = (model(x) - y.log()).square().mean()  # origin
        yield "forward", loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


model = network()
for stage, value in steps(model, adam(model), loader()):
    sys.stdout.write(f"{stage} {value:.3f}\n")
report(model)
