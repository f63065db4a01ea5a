"""Batches come by `next`, and the iterator is made anew when it runs out."""

from kit import adam, loader, network, report

KIND = "nonfinite_input"

model, data = network(), loader(nan=True, shuffle=True)
optimizer, batches = adam(model), iter(())
for step in range(20):
    try:
        x, y = next(batches)
    except StopIteration:
        batches = iter(data)
        x, y = next(batches)
    device = next(model.parameters()).device
    optimizer.zero_grad()
    (model(x.to(device)) - y).square().mean().backward()
    optimizer.step()
report(model)
