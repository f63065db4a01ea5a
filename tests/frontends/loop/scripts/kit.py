"""What the test programs share."""

import hashlib
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
BAD = 45  # the record whose target is 0, or whose input is NaN

torch.manual_seed(0)


def table(*, nan=False):
    x, y = torch.randn(64, 4), torch.rand(64, 1) + 0.5
    if not FIXED:
        (x if nan else y)[BAD, 0] = float("nan") if nan else 0
    return x, y


def loader(*, nan=False, **options):
    return DataLoader(TensorDataset(*table(nan=nan)), batch_size=8, **options)


def network(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, outputs))


def adam(*modules):
    return torch.optim.Adam([parameter for module in modules for parameter in module.parameters()], lr=0.01)


def report(*modules):
    """Print a digest of the weights and the random state, and whether the weights are finite."""
    tensors = [tensor for module in modules for tensor in module.state_dict().values()]
    digest = hashlib.sha256(b"".join(t.numpy().tobytes() for t in (*tensors, torch.get_rng_state())))
    print(f"weights {digest.hexdigest()}\nfinite {all(tensor.isfinite().all() for tensor in tensors)}")
