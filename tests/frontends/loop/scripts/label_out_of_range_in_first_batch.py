"""The first batch raises in an inner loop over heads, before any backward."""

import torch

from kit import DEVICE, FIXED, adam, network, report

KIND = "invalid_input"

heads = [network(3), network(3)]
optimizer = adam(*heads)
labels = torch.randint(3, (32,), device=DEVICE)
labels[2] = 2 if FIXED else 3
for x, y in zip(torch.randn(32, 4, device=DEVICE).split(8), labels.split(8), strict=True):
    loss = 0
    for head in heads:
        loss = loss + torch.nn.functional.cross_entropy(head(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
report(*heads)
