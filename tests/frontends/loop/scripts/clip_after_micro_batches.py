"""Scaled gradients are clipped after an inner accumulation loop."""

import torch

from kit import DEVICE, FIXED, adam, loader, network, report

KIND = "scaler_misuse"

model, scaler = network(), torch.amp.GradScaler(DEVICE, init_scale=256.0)
optimizer = adam(model)
for x, y in loader():
    for inputs, targets in zip(x.chunk(2), y.chunk(2), strict=True):
        scaler.scale((model(inputs) - targets).square().mean()).backward()
    if FIXED:
        scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # origin
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
report(model)
