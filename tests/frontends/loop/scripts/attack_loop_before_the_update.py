"""An inner loop calls backward for the input's gradient, before the real one."""

import torch

from kit import adam, loader, network, report

KIND = "nonfinite_forward"

model = network()
optimizer = adam(model)
for x, y in loader():
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(2):
        model(x + delta).square().mean().backward()
        delta.data += 0.01 * delta.grad.sign()
    optimizer.zero_grad()
    loss = (model(x + delta.detach()) - y.log()).square().mean()  # origin
    loss.backward()
    optimizer.step()
report(model)
