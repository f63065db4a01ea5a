"""What the test programs share."""

import hashlib
import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
BAD = 45  # the record whose target is 0, or whose input is NaN

if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
torch.manual_seed(0)


def table(*, nan=False, device=DEVICE):
    x, y = torch.randn(64, 4), torch.rand(64, 1) + 0.5
    if not FIXED:
        (x if nan else y)[BAD, 0] = float("nan") if nan else 0
    return x.to(device), y.to(device)


def loader(*, nan=False, device=DEVICE, **options):
    return DataLoader(TensorDataset(*table(nan=nan, device=device)), batch_size=8, **options)


def network(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, outputs)).to(DEVICE)


def adam(*modules):
    return torch.optim.Adam([parameter for module in modules for parameter in module.parameters()], lr=0.01)


def report(*modules):
    """Print a digest of the weights and the random state, and whether the weights are finite."""
    tensors = [tensor for module in modules for tensor in module.state_dict().values()]
    states = torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])
    digest = hashlib.sha256(b"".join(t.cpu().numpy().tobytes() for t in (*tensors, *states)))
    print(f"weights {digest.hexdigest()}\nfinite {all(tensor.isfinite().all() for tensor in tensors)}")
