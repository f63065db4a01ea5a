"""There is no loader, and the table that the step slices has a gap."""

from kit import adam, network, report, table

KIND = "nonfinite_input"

inputs, targets = table(nan=True)
model = network()
optimizer = adam(model)
for start in range(0, 64, 8):
    optimizer.zero_grad()
    (model(inputs[start : start + 8]) - targets[start : start + 8]).square().mean().backward()
    optimizer.step()
report(model)
