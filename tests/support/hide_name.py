"""Run as a program: trains under the guard once for each private name that it uses, with that name gone.

Torch needs most of these names itself, so it is the guard's spelling of each that changes, before it is imported.
"""

import ast
import gc
import importlib.machinery
import importlib.util
import json
import os
import re
import sys
import traceback
import warnings
from pathlib import Path

import lightning  # noqa: F401
import torch._dynamo

PACKAGE = Path(importlib.util.find_spec("lightning_gradguard").origin).parent
FILES = [file for file in sorted(PACKAGE.rglob("*_private.py")) if "deepspeed" not in file.name]  # unused here


def spellings(tree):
    """The strings that hold a path or an attribute's name, as opposed to prose."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.fullmatch(
            r"[\w.:]*(?<![a-z])_[a-zA-Z][\w.:]*|[\w.]*:[\w.]+|fit_loop\..*", str(node.value)
        ):
            yield node


def train_without(name):
    def compile_without(loader, fullname):
        if Path(loader.path) not in FILES:
            return get_code(loader, fullname)
        tree = ast.parse(Path(loader.path).read_text())
        for node in spellings(tree):
            node.value += "_gone" * (node.value == name)
        return compile(tree, loader.path, "exec")

    get_code, importlib.machinery.SourceFileLoader.get_code = (
        importlib.machinery.SourceFileLoader.get_code,
        compile_without,
    )
    from lightning_gradguard import GradGuard
    from tests.harness import Model, batches, fit, fp16, is_finite, mse, normed

    def manual(model, batch):
        model.zero_grad()
        model.manual_backward(mse(model, batch))
        model.optimizers().step()

    outcomes = {
        "healthy": fit(Model(net=normed(), spare=torch.nn.Linear(1, 1)), batches(12), GradGuard(log_statistics=True)),
        "overflows": fit(Model(manual, manual=True), batches(8), **fp16(init_scale=2.0**18)),
        "raise": fit(Model(net=normed()), batches(5, spoil=3)),
        "skip": fit(Model(manual, manual=True, net=normed()), batches(5, spoil=3), GradGuard("skip")),
    }
    return {
        run: {
            "error": outcome.error and type(outcome.error).__name__,
            "finite": is_finite(outcome.model),
            "internal": [finding.summary for finding in outcome.alarms if finding.kind == "internal_error"],
            "alarms": [finding.batch_idx for finding in outcome.alarms if finding.kind != "internal_error"],
        }
        for run, outcome in outcomes.items()
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.freeze()  # or each child's collector copies the pages of all that is imported
    for name in sorted({node.value for file in FILES for node in spellings(ast.parse(file.read_text()))}):
        assert "lightning_gradguard" not in sys.modules
        if not os.fork():
            try:
                result = train_without(name)
            except BaseException:
                result = traceback.format_exc()
            print(json.dumps([name, result]), flush=True)
            os._exit(0)
        os.wait()
