"""The package's shape: one direction of imports, and private names that are each in one place and still exist."""

import ast
import graphlib
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import lightning_gradguard
from lightning_gradguard.frontends.lightning import lightning_private
from lightning_gradguard.kinds import KINDS
from lightning_gradguard.replay.replayable import Moment
from lightning_gradguard.support import torch_private
from lightning_gradguard.support.patches import Patches
from tests.harness import Model, fit

PACKAGE = Path(lightning_gradguard.__file__).parent
LAYERS = [
    *("kinds", "support", "finding", "serialization", "options", "monitor", "source", "trace", "replay", "distributed"),
    *("records", "report", "repro", "gate", "checks", "session", "frontends", "callbacks", "environment", "cli"),
    *("__main__", "__init__"),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"lightning_gradguard(\.\w+)+", str(node.value)):
            # An import by name is one too, unless all that the name is for is to read old pickles.
            yield from [node.value] * (node.value.split(".")[1] in set(LAYERS) - {"callbacks"})


def test_imports_go_one_way():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, *rest in (name.split(".") for name in imports(path)):
            if top == "lightning_gradguard" and rest:
                assert LAYERS.index(rest[0]) <= LAYERS.index(layer), path
            assert layer == "frontends" or top not in ("lightning", "pytorch_lightning"), path
            assert top != "torch" or path.name == "torch_private.py" or not any(n.startswith("_") for n in rest), path


def test_no_module_imports_itself_by_any_route():
    modules = {
        ".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): p
        for p in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)} & modules.keys()
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_an_import_by_name_is_seen(tmp_path):
    (path := tmp_path / "module.py").write_text('importlib.import_module("lightning_gradguard.report.files")')
    assert list(imports(path)) == ["lightning_gradguard.report.files"]


def test_front_ends_reach_the_checks_and_the_gate_only_through_the_session():
    allowed = ("gate.cancelling", "gate.update", "gate.numbers", "checks.context")  # types, and the last resort's test
    used = {
        name.removeprefix("lightning_gradguard.")
        for path in PACKAGE.glob("frontends/**/*.py")
        for name in imports(path)
    }
    assert [name for name in used if name.startswith(("gate.", "checks.")) and not name.startswith(allowed)] == []


def test_no_code_reads_what_a_finding_says_of_the_weights():
    reads = [
        path.name
        for path in PACKAGE.rglob("*.py")
        if re.search(r"(finding|cause|found)\.weights\b(?!``)", path.read_text())
    ]
    assert reads == ["text.py"]


def test_control_path_names_no_kind():
    names = [
        *(f"session/{name}.py" for name in ("__init__", "errors", "updates")),
        "checks/dispatch.py",
        "report/reporter.py",
        *(f"gate/{name}.py" for name in ("gate", "decide", "recovery")),
    ]
    words = {name: re.findall(r"\w+", (PACKAGE / name).read_text()) for name in names}
    assert [(name, kind) for name in names for kind in KINDS if kind in words[name]] == []


def test_every_class_says_what_it_is_for():
    nodes = [(path, node) for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    assert [(p.name, n.name) for p, n in nodes if isinstance(n, ast.ClassDef) and not ast.get_docstring(n)] == []


def test_every_imported_package_is_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = {requirement.partition(">=")[0] for requirement in project["dependencies"] if ">=" in requirement}
    imported = {name.partition(".")[0] for path in PACKAGE.rglob("*.py") for name in imports(path)}
    assert imported - sys.stdlib_module_names - {"lightning_gradguard"} == declared


def test_public_surface():
    public = {
        "GradGuard",
        "NonFiniteGuard",
        "AutogradGuard",
        "ScalerGuard",
        "GradientMonitor",
        "LoopGuard",
        "Finding",
        "GradGuardError",
    }
    assert {getattr(lightning_gradguard, name).__name__ for name in lightning_gradguard.__all__} == public


def test_autograds_private_names():
    number, weight, seen = torch_private.next_node_number(), torch.ones(2, requires_grad=True), []
    result = weight.exp()
    assert torch_private.node_number(result.grad_fn) == number and torch_private.running_node() is None

    def hook(_):
        seen.append(torch_private.running_node())
        torch_private.after_backward(lambda: seen.append(weight.grad))

    result.register_hook(hook)
    result.sum().backward()
    assert seen[0] is result.grad_fn and seen[1] is weight.grad
    assert "second time" in dict(torch_private.saved_tensor_errors(result.grad_fn))["result"]
    assert getattr(torch.autograd, torch_private.ENGINE_ENTRY) is torch_private.engine_entry()
    assert torch_private.module_call_code().co_name == "_call_impl"


def test_tensors_private_names():
    tensor, copy = torch.tensor([3.0, 4.0]), torch.zeros(2)
    with torch_private.preserve_version(tensor):
        assert torch_private.version(tensor.mul_(1)) == 1
    assert torch_private.version(tensor) == 0 and torch_private.view_base(tensor[:1]) is tensor
    torch_private.foreach_copy([copy], [tensor])
    assert torch_private.foreach_norm([copy.half()], torch.float32)[0] == 5
    assert torch_private.sparse_values(tensor.to_sparse()).tolist() == [3, 4]
    assert torch_private.op_schema(torch.ops.aten.add_.Tensor).arguments[0].alias_info.is_write
    norm = nn.BatchNorm1d(1)
    assert "running_var" in torch_private.own_buffers(norm) and set(torch_private.module_registries()) <= set(
        vars(norm)
    )


def test_scalers_private_names():
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=4.0), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight.sum() / 0).backward()
    scaler.unscale_(optimizer)
    assert torch_private.scale_tensor(scaler) == 4 and torch_private.inf_record(scaler, optimizer) == [1]
    torch_private.forget_step(scaler)
    assert not torch_private.inf_record(scaler, optimizer)
    assert torch_private.unscales_itself(torch.optim.Adam([weight], fused=True))


def test_compilers_private_names():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    assert torch_private.is_compiled(compiled) and not torch_private.anything_compiled()
    compiled(torch.ones(1))
    assert torch_private.anything_compiled()
    torch.compiler.reset()


@pytest.mark.parametrize("manual", [False, True])
def test_lightnings_private_names(manual):
    outcome = fit(Model(lambda model, batch: None, manual=manual), guard=False)
    trainer, steps = outcome.trainer, outcome.trainer.global_step
    with Patches() as patches:
        lightning_private.set_clock(trainer, patches, Moment(epoch=7, batch_idx=0, global_step=99))
        lightning_private.count_manual_step(trainer)
        assert (trainer.current_epoch, trainer.global_step) == (7, 99 + manual)
    assert (trainer.current_epoch, trainer.global_step) == (1, steps)
    assert lightning_private.logged_step(trainer) == 6
    assert hasattr(trainer.precision_plugin, lightning_private.BEFORE_STEP)
    assert hasattr(ModelCheckpoint, lightning_private.LINK_CHECKPOINT) and not lightning_private.is_compiled(
        outcome.model
    )
