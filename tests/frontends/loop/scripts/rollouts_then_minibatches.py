"""Rollouts are gathered without gradients, then reused for several epochs of minibatches."""

import torch

from kit import DEVICE, adam, network, report, table

KIND = "nonfinite_backward"

policy = network()
optimizer, (states, gains) = adam(policy), table()
for iteration in range(2):
    old = torch.zeros(64, 1, device=DEVICE)
    for t in range(64):
        with torch.no_grad():
            old[t] = policy(states[t])
    for reuse in range(2):
        order = torch.randperm(64)
        for start in range(0, 64, 16):
            rows = order[start : start + 16]
            ratio = (policy(states[rows]) - old[rows]).exp()
            loss = (ratio * gains[rows]).sqrt().mean()  # origin
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
report(policy)
