"""Each fold builds its own model and optimizer; only the last meets the bad record."""

from kit import adam, network, report, table

KIND = "nonfinite_forward"

inputs, targets = table()
for fold in range(3):
    model = network()
    optimizer = adam(model)
    rows = slice(16 * fold, 16 * fold + 16)
    for epoch in range(2):
        for x, y in zip(inputs[rows].split(4), targets[rows].split(4), strict=True):
            optimizer.zero_grad()
            (model(x) - y.log()).square().mean().backward()  # origin
            optimizer.step()
    report(model)
