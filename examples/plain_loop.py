"""A plain loop with two optimizers and two scalers. The second loss is rebuilt from numbers, which cuts its graph."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import LoopGuard

torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(64, 8), torch.randn(64, 4), torch.rand(64, 2)), batch_size=8)
boxes, masks = nn.Linear(8, 4), nn.Linear(8, 2)
box_optimizer, mask_optimizer = (torch.optim.SGD(head.parameters(), lr=0.1) for head in (boxes, masks))
box_scaler, mask_scaler = (torch.amp.GradScaler("cpu", init_scale=256.0) for _ in range(2))

with LoopGuard() as guard:
    for features, true_boxes, true_masks in loader:
        guard.begin_step(features, true_boxes, true_masks)
        with torch.autocast("cpu", dtype=torch.float16):
            box_loss = nn.functional.mse_loss(boxes(features), true_boxes)
            terms = [nn.functional.mse_loss(*pair) for pair in zip(masks(features), true_masks, strict=True)]
            mask_loss = torch.tensor(terms, requires_grad=True).mean()  # the cure is `torch.stack(terms).mean()`
        box_scaler.scale(box_loss).backward()
        mask_scaler.scale(mask_loss).backward()
        for scaler, optimizer in ((box_scaler, box_optimizer), (mask_scaler, mask_optimizer)):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
