"""The optimizer is a deep copy, and gets a scheduler in the second epoch."""

import copy

import torch

from kit import adam, network, report, table

KIND = "nonfinite_forward"

template = network()
model, optimizer = copy.deepcopy((template, adam(template)))
inputs, targets = table()
scheduler = None
for epoch in range(2):
    if epoch == 1:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for x, y in zip(inputs.split(8)[: 4 + 4 * epoch], targets.split(8), strict=False):
        optimizer.zero_grad()
        (model(x) - y.log()).square().mean().backward()  # origin
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
report(model)
