"""On a GPU the cost is in launches and waits, and those can be counted anywhere."""

import itertools
import statistics
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import lightning_gradguard
from lightning_gradguard import GradGuard, LoopGuard
from lightning_gradguard.trace.tracer import Tracer
from tests.harness import SIMULATION, Model, Runs, adam, batches, fit, fp16, mse, normed, one_each, state_of

READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "equal")


def per_batch(model, guard, **options):
    """The ops dispatched and the reads made by each of batches 8 to 15."""
    counts, marks = Counter(), []

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts["ops"] += 1
            return func(*args, **(kwargs or {}))

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            counts["reads"] += getattr(func, "__name__", "") in READS
            return func(*args, **(kwargs or {}))

    mark = LambdaCallback(on_train_batch_start=lambda *_: marks.append(counts.copy()))
    with Ops(), Reads():
        outcome = fit(model, batches(17), guard, [mark], **options)
    assert outcome.error is None and not (guard and guard.findings)
    return [after - before for before, after in itertools.pairwise(marks[8:])]


def added(what, build, options=dict, **guard):
    plain, guarded = (per_batch(build(), each, **options()) for each in (False, GradGuard(**guard)))
    return [mine[what] - theirs[what] for mine, theirs in zip(guarded, plain, strict=True)]


class LogsInItsHook(Model):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm())


@pytest.mark.parametrize("options", [dict, lambda: fp16(init_scale=8.0), lambda: {"gradient_clip_val": 0.1}])
@pytest.mark.parametrize("cls", [Model, LogsInItsHook])
def test_one_host_read_for_each_optimizer_step_and_none_while_accumulating(cls, options):
    reads = added("reads", lambda: cls(net=normed()), lambda: options() | {"accumulate_grad_batches": 2})
    assert reads == [0, 1] * 4


def test_manual_optimization_with_a_scaler_reads_once():
    def step(model, batch):
        model.optimizers().zero_grad()
        model.manual_backward(mse(model, batch))
        model.optimizers().step()

    assert added("reads", lambda: Model(step, manual=True), lambda: fp16(init_scale=8.0)) == [1] * 8


@pytest.mark.parametrize("toggles", [False, True])
def test_healthy_run_with_two_optimizers_and_a_scaler_is_not_replayed(toggles):
    runs = Runs()

    def step(model, batch):
        runs.note()
        for optimizer, net in zip(model.optimizers(), (model.net, model.critic), strict=True):
            if toggles:
                model.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            model.manual_backward(net(batch[0]).square().mean())
            optimizer.step()
            model.untoggle_optimizer(optimizer)

    model = Model(step, one_each("net", "critic"), manual=True, critic=nn.Linear(4, 1))
    fit(model, batches(9), **fp16(init_scale=8.0)).assert_silent()
    assert runs.count == 9


def test_what_is_stacked_for_the_read_has_one_dtype():
    stacked = []

    class Stacks(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.stack.default:
                stacked.append({tensor.dtype for tensor in args[0]})
            return func(*args, **(kwargs or {}))

    with Stacks():
        fit(Model(lambda m, b: mse(m, b).bfloat16(), net=normed())).assert_silent()
    assert stacked and all(dtypes == {torch.float32} for dtypes in stacked)


def test_ops_do_not_grow_with_the_number_of_tensors():
    def build(count):
        model = Model(lambda m, b: mse(m, b) + torch.stack(list(m.many)).sum())
        model.many = nn.ParameterList(torch.zeros(2) for _ in range(count - 2))
        for index in range(count):
            model.register_buffer(f"buffer{index}", torch.zeros(2))
        return model

    few, many = added("ops", lambda: build(10)), added("ops", lambda: build(1000))
    assert few == many and max(few) <= 10


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it, guard or no guard
def test_no_compilation_and_no_graph_is_added(manual):
    class Compiled(Model):
        def training_step(self, batch, batch_idx):
            loss = mse(self, batch)
            if not manual:
                return loss
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            return None

    def run(guard):
        graphs = []

        def backend(graph, inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
            return graph.forward

        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        model = Compiled(manual=manual, net=normed(), spare=nn.Linear(1, 1))
        outcome = fit(torch.compile(model, backend=backend), batches(12), guard)
        assert outcome.error is None and not (guard and outcome.alarms)
        outcome.model, breaks = model, sum(counters["graph_break"].values())
        torch.compiler.reset()
        return graphs, state_of(outcome), breaks

    (*guarded, guarded_breaks), (*plain, plain_breaks) = run(GradGuard()), run(False)
    assert guarded == plain and plain[0]
    # A manual step breaks at `manual_backward` anyway. The guard's wrapper there may break first, and adds no graph.
    assert guarded_breaks - plain_breaks in ((0, 1) if manual else (0,))


def test_traced_ops_of_one_call_share_their_frames():
    tracer, values = Tracer(), torch.ones(2)
    with tracer.following(ops=True, functions=False):
        for _ in range(50):
            values.sin().cos()
    assert len(tracer.ops) == 100 and len({id(op.stack.frames) for op in tracer.ops}) == 2


@pytest.mark.cuda
@pytest.mark.unsimulated(reason="it has no `set_sync_debug_mode`; the next test counts waits")
def test_one_wait_on_cuda():
    def waits(guard):
        marks = []
        with pytest.warns() as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                mark = LambdaCallback(on_train_batch_start=lambda *_: marks.append(len(caught)))
                fit(Model(net=normed()), batches(17), guard, [mark], accelerator="cuda")
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return marks[16] - marks[8]

    assert waits(GradGuard()) - waits(False) == 8


@pytest.mark.simulated
@pytest.mark.parametrize(("sync", "waits"), [("eager", 8), ("deferred", 0)])
def test_waits_for_the_simulated_device(sync, waits):
    def count(guard):
        marks = []
        mark = LambdaCallback(on_train_batch_start=lambda *_: marks.append(SIMULATION.simulated_waits()))
        fit(Model(net=normed()), batches(17), guard, [mark])
        return marks[16] - marks[8]

    assert count(GradGuard(sync=sync)) - count(False) == waits


def calls_per_batch(train):
    """Python calls into the package, for each of batches 40 to 99. ``train`` calls its argument before each batch."""
    package, counts = str(Path(lightning_gradguard.__file__).parent), []

    def profile(frame, event, argument):
        counts[-1] += event == "call" and frame.f_code.co_filename.startswith(package)

    def next_batch(*_):
        counts.append(0)
        sys.setprofile(profile if 40 < len(counts) <= 100 else None)

    train(next_batch)
    return statistics.median(counts[40:100])


def network(depth):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)), nn.Linear(4, 1))


def records():
    return DataLoader(TensorDataset(torch.randn(808, 4), torch.randn(808, 1)), 8)


def manual_step(model, batch):
    model.optimizers().zero_grad()
    model.manual_backward(mse(model, batch))
    model.optimizers().step()


def fitted(next_batch, net=None, guard=None, step=mse, **options):
    model = Model(step, adam, manual=step is manual_step, net=net or network(2))
    fit(model, records(), guard, [LambdaCallback(on_train_batch_start=next_batch)], **options).assert_silent()


def looped(next_batch, depth=2):
    net = network(depth)
    optimizer = torch.optim.Adam(net.parameters())
    with LoopGuard() as guard:
        for rows in torch.randn(101, 8, 4):
            next_batch()
            guard.begin_step(rows)
            optimizer.zero_grad()
            (net(rows) - 1).square().mean().backward()
            optimizer.step()


SET_UPS = {
    "default": fitted,
    "batch norm": lambda mark: fitted(mark, normed()),
    "skip": lambda mark: fitted(mark, guard=GradGuard("skip")),
    "fp16": lambda mark: fitted(mark, **fp16(init_scale=8.0)),
    "manual": lambda mark: fitted(mark, step=manual_step),
    "plain loop": looped,
}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_healthy_step_makes_at_most_eighty_python_calls(name):
    assert calls_per_batch(SET_UPS[name]) <= 80


@pytest.mark.parametrize("sync", ["eager", "deferred"])
def test_the_calls_do_not_grow_with_the_model(sync):
    small, large = (
        calls_per_batch(partial(fitted, net=network(depth), guard=GradGuard(sync=sync))) for depth in (1, 6)
    )
    assert large == small
