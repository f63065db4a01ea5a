"""After a healthy first phase, a second loop with the same optimizer fails on its first batch."""

from kit import FIXED, adam, loader, network, report

KIND = "inplace_conflict"

model, data = network(), loader()
optimizer = adam(model)
for x, y in data:
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
for x, y in data:
    gate = model(x).sigmoid()
    if not FIXED:
        gate += 1  # origin
    optimizer.zero_grad()
    (gate - y).square().mean().backward()
    optimizer.step()
report(model)
