"""A recurrent state is carried in a list, and never detached."""

import torch

from kit import DEVICE, FIXED, adam, loader, report

KIND = "graph_freed"

cell, head = torch.nn.GRUCell(4, 8, device=DEVICE), torch.nn.Linear(8, 1, device=DEVICE)
optimizer, memory = adam(cell, head), [torch.zeros(8, 8, device=DEVICE)]
for x, y in loader():
    state = cell(x, memory[0])  # origin
    optimizer.zero_grad()
    (head(state) - y).square().mean().backward()  # origin
    optimizer.step()
    memory[0] = state.detach() if FIXED else state
report(cell, head)
