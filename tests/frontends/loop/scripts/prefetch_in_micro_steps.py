"""A `while True` with an inner accumulation loop that fetches the next batch before backward."""

import torch

from kit import adam, network, report, table

KIND = "nonfinite_forward"

inputs, targets = table()
model, cursor = network(), 0
optimizer = adam(model)


def get_batch():
    global cursor
    start, cursor = cursor, (cursor + 4) % 64
    return inputs[start : start + 4], targets[start : start + 4]


X, Y = get_batch()
done = 0
while True:
    for micro in range(2):
        loss = (model(X) - Y.log()).square().mean() / 2  # origin
        X, Y = get_batch()
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    done += 1
    if done == 8:
        break
report(model)
