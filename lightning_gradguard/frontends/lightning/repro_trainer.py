"""A one-process Trainer that is set up like the one that failed."""

from __future__ import annotations

import contextlib
import math
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gradguard.frontends.lightning.packages import package_of
from lightning_gradguard.repro.errors import CannotReplay
from lightning_gradguard.repro.files import Manifest
from lightning_gradguard.repro.manifest import Scaler
from lightning_gradguard.serialization.reading import conform
from lightning_gradguard.support.patches import Patches

# With the dtype in which each one hands a batch to the step.
PRECISIONS = {
    "32-true": torch.float32,
    "64-true": torch.float64,
    "16-mixed": torch.float32,
    "bf16-mixed": torch.float32,
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
}


@contextlib.contextmanager
def trainer_for(
    module: Any, manifest: Manifest, *, precision: str, scaler: dict[str, Any] | None, device: str, **options: Any
) -> Iterator[Any]:
    """Yield a Trainer like the failed run's. ``scaler`` is its GradScaler's state; ``options`` go to the Trainer."""
    if precision not in PRECISIONS:
        raise CannotReplay(f"a replay cannot run in {precision!r}; `--precision` takes {', '.join(PRECISIONS)}")
    if device == "cuda" and not torch.cuda.is_available():
        raise CannotReplay("there is no CUDA device here; use `--device cpu`")
    package, settings = package_of(module), manifest["trainer"]
    environments = package_of(module, "plugins.environments")

    class OneProcess(environments.LightningEnvironment):  # type: ignore[name-defined]
        """A cluster environment that launches no processes and ignores any surrounding cluster job."""

        creates_processes_externally = True

        def local_rank(self) -> int:
            return 0

        def node_rank(self) -> int:
            return 0

    class Trainer(package.Trainer):  # type: ignore[name-defined]
        """A Trainer that reports the rank, world size and number of steps of the failed run."""

        global_rank, world_size = manifest["rank"], manifest["world_size"]
        is_global_zero = manifest["rank"] == 0
        estimated_stepping_batches = settings["estimated_stepping_batches"] or math.inf

    plugins = [OneProcess()]
    if precision == "16-mixed":  # given only the name, Lightning would use bf16 on a CPU
        grad_scaler = torch.amp.GradScaler(device)
        if scaler:
            grad_scaler.load_state_dict(conform(scaler, Scaler, "trainer.scaler"))
        plugins.append(package.plugins.MixedPrecision(precision, device, grad_scaler))
    else:
        options["precision"] = precision
    with contextlib.ExitStack() as stack:
        if settings["distributed"]:
            stack.enter_context(_group_of_one())
            options["strategy"] = package.strategies.DDPStrategy(
                process_group_backend="gloo", find_unused_parameters=settings["find_unused_parameters"]
            )
            _repeat_gathers(stack.enter_context(Patches()), options["strategy"], manifest["world_size"])
        if module.automatic_optimization:
            names = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
            options |= {name: settings[name] for name in names}
        yield Trainer(
            accelerator=device,
            devices=1,
            plugins=plugins,
            logger=package.loggers.logger.DummyLogger(),
            max_epochs=settings["max_epochs"],
            max_steps=settings["max_steps"],
            limit_val_batches=0,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )


@contextlib.contextmanager
def _group_of_one() -> Iterator[None]:
    """Open a process group of one rank, so that DDP's own checks run and a step's collectives have a group."""
    if dist.is_initialized():
        raise CannotReplay("a process group is open already; the factory must not call `init_process_group`")
    # Gloo would otherwise look up the host's name, and listen on that address.
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    with contextlib.ExitStack() as stack:
        if loopback is not None and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = loopback
            stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME", None)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        yield


def _repeat_gathers(patches: Patches, strategy: Any, world_size: int) -> None:
    """Make `self.all_gather` keep its shape, by repeating this rank's data in the place of every other rank's."""

    def all_gather(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return torch.cat([original(*args, **kwargs)] * world_size)

    patches.wrap(strategy, "all_gather", all_gather)
