import importlib
import os
import sys
import textwrap
from typing import NamedTuple

import pytest
import torch

from lightning_gradguard.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def gradguard(capsys, monkeypatch):
    """The command, in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes the user's `program.py`, or a new version of it, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    environment = dict(os.environ)

    def write(source):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        sys.modules.pop("program", None)
        importlib.invalidate_caches()
        return importlib.import_module("program")

    yield write
    sys.modules.pop("program", None)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
