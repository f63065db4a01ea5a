"""One function trains and validates, under an outer autocast, and cuts the encoder off."""

import torch

from kit import DEVICE, FIXED, adam, loader, network, report

KIND = "graph_cut"


def run_epoch(encoder, head, data, optimizer=None):
    with torch.set_grad_enabled(optimizer is not None), torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
        for x, y in data:
            features = encoder(x) if FIXED else torch.tensor(encoder(x).tolist(), device=DEVICE)  # origin
            loss = (head(features) - y).square().mean()
            if optimizer is None:
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


encoder, head, data = network(4), network(), loader()
optimizer = adam(encoder, head)
for epoch in range(3):
    run_epoch(encoder, head, data)
    run_epoch(encoder, head, data, optimizer)
report(encoder, head)
