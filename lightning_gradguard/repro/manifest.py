"""The schema of `repro.json`, as its reader checks it. A `Node` is checked later, when it is decoded."""

from typing import Annotated, Any, TypedDict

Node = Any
_Flag = Any  # only its truth is used
_Count = Annotated[int, range(2**63)]
_Size = Annotated[int, range(1, 2**20)]
_OfClass = TypedDict("_OfClass", {"class": str})


class _Callback(_OfClass):
    """One of the user's callbacks."""

    blamed: _Flag


class _Trainer(TypedDict):
    """The Trainer's settings."""

    precision: str
    device: str
    compiled: _Flag
    scaler: Node
    accumulate_grad_batches: _Size
    gradient_clip_val: float | None
    gradient_clip_algorithm: str | None
    max_epochs: float | None
    max_steps: float | None
    estimated_stepping_batches: float | None
    distributed: _Flag
    find_unused_parameters: _Flag
    callbacks: list[_Callback]


class _Baseline(TypedDict):
    """One optimizer's recent gradient norms."""

    recent: list[float]
    highest: float


class _Guard(TypedDict):
    """The guard's settings."""

    ignore: list[str]
    audit: bool
    spike_factor: Node
    baselines: dict[str, _Baseline]


class _Step(TypedDict):
    """One stored batch."""

    epoch: _Count
    batch_idx: _Count
    global_step: _Count
    batch: Node
    random: dict[str, Node]


class _Omission(TypedDict):
    """A part that the repro lacks."""

    what: str
    why: str
    names: list[str]
    needed: bool


class Whole(TypedDict):
    """The top level of a manifest. Its ``state`` is empty if it has no steps."""

    kind: str
    rank: _Count
    world_size: _Size
    versions: dict[str, Any]
    trainer: _Trainer
    guard: _Guard
    steps: list[_Step]
    state: dict[str, Any]
    left_out: list[_Omission]
    tensors: dict[str, int]


class _Attribute(TypedDict):
    """A plain attribute of a module, a callback or a helper."""

    owner: str
    name: str
    role: str
    value: Node


class _Flags(TypedDict):
    """The values of `requires_grad` or `training` by name, and whether the user's code changes them in training."""

    changes: _Flag
    values: dict[str, _Flag]


class _Optimizer(_OfClass):
    """One optimizer's learning rates and state."""

    learning_rates: list[Node]
    scheduled: _Flag
    state: dict[str, Node]


class State(TypedDict):
    """The model's state before the first stored step."""

    tensors: dict[str, dict[str, Any]]
    poisoned: list[str]
    attributes: list[_Attribute]
    requires_grad: _Flags
    training: _Flags
    optimizers: list[_Optimizer]


class Scaler(TypedDict):
    """The decoded state of a `GradScaler` that is enabled."""

    scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    _growth_tracker: Annotated[int, range(2**31)]
