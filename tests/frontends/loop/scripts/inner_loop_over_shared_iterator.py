"""Micro-batches come from an inner `for` over a slice of one iterator."""

import itertools

from kit import adam, loader, network, report

KIND = "nonfinite_forward"

model = network()
optimizer, batches = adam(model), iter(loader())
for update in range(4):
    for x, y in itertools.islice(batches, 2):
        (model(x) - y.log()).square().mean().backward()  # origin
    optimizer.step()
    optimizer.zero_grad()
report(model)
