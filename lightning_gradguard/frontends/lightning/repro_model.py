"""Building the user's LightningModule for a replay, from its saved hyperparameters or from a config file."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_gradguard.repro.errors import CannotReplay
from lightning_gradguard.support.ownership import is_a


def hyperparameters_of(module: Any) -> dict[str, Any]:
    """Return what a module has saved of its arguments. Defaults are left out, so that a fix to one counts."""
    saved, defaults = dict(module.hparams_initial), inspect.signature(type(module)).parameters

    def is_default(name: str, value: object) -> bool:
        default = defaults[name].default if name in defaults else inspect.Parameter.empty
        return (
            type(default) in (bool, int, float, str, type(None)) and type(default) is type(value) and default == value
        )

    return {
        name: value
        for name, value in saved.items()
        if not (str(name).startswith("_") or is_default(name, value) or is_a(value, "Module"))
    }


def read_config(path: Path) -> dict[str, Any]:
    """Return a LightningCLI config, or a logger's `hparams.yaml` in that form."""
    from lightning.pytorch.core.saving import load_hparams_from_yaml

    if not path.is_file():
        raise CannotReplay(f"{path} does not exist")
    try:
        config = load_hparams_from_yaml(path, use_omegaconf=False)
    except Exception as error:
        raise CannotReplay(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise CannotReplay(f"{path} holds no settings by name")
    config = config["fit"] if isinstance(config.get("fit"), dict) else config
    if isinstance(config.get("model"), dict) or "trainer" in config:
        return config
    arguments = {name: value for name, value in config.items() if not str(name).startswith("_")}
    named = {"class_path": config["_class_path"], "init_args": arguments} if "_class_path" in config else arguments
    return {"model": named, "is_flat": "_instantiator" not in config}


def class_path_in(config: Mapping[str, Any]) -> str | None:
    model = config.get("model")
    return model if isinstance(model, str) else (model or {}).get("class_path")


def from_hyperparameters(cls: type, saved: Mapping[str, Any]) -> Any:
    """Build a module as `load_from_checkpoint` would. A class that the values name is not imported."""
    if classes := [name for name, value in saved.items() if isinstance(value, dict) and "class_path" in value]:
        raise CannotReplay(f"the argument `{classes[0]}` is built by LightningCLI, so pass the run's --config")
    parameters = inspect.signature(cls).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    required = [n for n, each in parameters.items() if each.default is each.empty and "VAR" not in each.kind.name]
    if len(required) == 1 and saved and not (takes_any or parameters.keys() & saved.keys()):
        from lightning.fabric.utilities.data import AttributeDict

        return cls(AttributeDict(saved))  # its one argument was a namespace or a dict, whose items it has saved
    if missing := [name for name in required if name not in saved]:
        raise CannotReplay(
            f"`{cls.__name__}` needs `{missing[0]}`, which the run has not saved; call `save_hyperparameters()` in its "
            "constructor, or pass --config, or name a function that builds it"
        )
    return cls(**{name: value for name, value in saved.items() if takes_any or name in parameters})


def from_config(cls: type, config: Mapping[str, Any], saved: Mapping[str, Any], callbacks: list[str]) -> Any:
    """Build a module and the named callbacks as LightningCLI would. ``saved`` fills in the arguments that it links."""
    model = config.get("model") if isinstance(config.get("model"), dict) else {}
    assert model is not None
    given = {**model.get("init_args", {}), **model.get("dict_kwargs", {})} if "class_path" in model else model
    if config.get("is_flat"):
        return from_hyperparameters(cls, {**saved, **given})
    from lightning.pytorch.cli import instantiate_class, instantiate_module

    parameters = inspect.signature(cls).parameters
    module: Any = instantiate_module(cls, {**{k: v for k, v in saved.items() if k in parameters}, **given})
    if isinstance(optimizer := config.get("optimizer"), dict) and "class_path" in optimizer:
        module.configure_optimizers = lambda: _optimizer_for(module, optimizer)
    listed = (config.get("trainer") or {}).get("callbacks") or []
    entries = [{"class_path": each} if isinstance(each, str) else each for each in listed]
    own = [each for each in entries if each["class_path"].rpartition(".")[2] in callbacks]
    return module, [instantiate_class((), each) for each in own] if len(own) >= len(callbacks) else None


def _optimizer_for(module: Any, entry: Mapping[str, Any]) -> Any:
    from lightning.pytorch.cli import LightningArgumentParser, instantiate_class

    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_optimizer_args()  # which knows short names, and reads `1e-3` as a number
    parsed = parser.parse_object({"optimizer": dict(entry)}).as_dict()["optimizer"]
    return instantiate_class(module.parameters(), parsed)
