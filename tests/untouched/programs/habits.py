"""Things that healthy programs do. Each subclass of `Habit` is tried in pairs with the others."""

import contextlib
import copy
import csv
import functools
import gzip
import io
import itertools
import logging
import multiprocessing
import os
import pickle
import queue
import random
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

exit_code = 0


class Habit:
    ranks = 1
    needs = ()  # modules, which are imported before the program is forked

    def build(self, run):
        pass

    def before(self, run, x):
        return x

    def loss(self, run, x, loss):
        return loss

    def update(self, run, compute):
        """Of two habits that override this, only the first has its way."""
        loss = compute()
        run.optimizer.zero_grad()
        run.backward(loss)
        run.optimizer.step()

    def after(self, run):
        pass

    def end(self, run):
        pass


class Wrapper(nn.Module):
    """Gives DDP all the parameters, and the step's forward pass."""

    def __init__(self, net):
        super().__init__()
        self.net, self.function = net, functools.partial(vars(net).pop("forward_of_step", None) or net.layers)

    def forward(self, x):
        return self.function(x)


def add_branch(run, name, module):
    """A trainable module whose output is added to the network's."""
    run.net[name], before = module, run.forward
    run.forward = lambda x: before(x) + 0.1 * module(x)


def fit_line(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
    return model[0].weight.tolist()


def line():
    model = nn.Sequential(nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def counting_backend(run):
    def backend(graph, inputs):
        run.notes.append([node.op for node in graph.graph.nodes].count("call_function"))
        return graph.forward

    return backend


class Distiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(4, 1)
        self.teacher = nn.Sequential(nn.Linear(4, 1), nn.Dropout()).requires_grad_(False)

    def forward(self, x):
        self.teacher.eval()
        for _ in range(2):
            x = x.tanh()
        return self.student(x) - self.teacher(x)


class CompiledModule(Habit):
    needs = ("torch._dynamo",)

    def build(self, run):
        add_branch(run, "compiled", torch.compile(Distiller(), backend=counting_backend(run), fullgraph=True))


class CompiledLate(Habit):
    """In the step that follows a suspicion, which is when the guard's short patches are on."""

    needs = ("torch._dynamo",)

    def build(self, run):
        run.net["unused"], self.distiller = nn.Linear(1, 1), Distiller().requires_grad_(False)

    def loss(self, run, x, loss):
        if run.step == 9:
            self.distiller = torch.compile(self.distiller, backend=counting_backend(run), fullgraph=True)
        return loss + self.distiller(x).mean()


class CompiledUpdate(Habit):
    needs = ("torch._dynamo",)

    def build(self, run):
        @torch.compile(backend=counting_backend(run))
        def descend(loss):
            run.optimizer.zero_grad()
            run.backward(loss * 2)

        self.descend = descend

    def update(self, run, compute):
        self.descend(compute())
        run.optimizer.step()


class Scripted(Habit):
    def build(self, run):
        add_branch(
            run, "scripted", torch.jit.script(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)))
        )


def repeated(x):
    for _ in range(3):
        x = torch.tanh(x)
    return x


class TracedInTheStep(Habit):
    def before(self, run, x):
        if run.step in (0, 1, 9):
            self.traced = torch.jit.trace(repeated, x)
            run.notes.append([node.kind() for node in self.traced.graph.nodes()])
        return self.traced(x)


def discounted(rewards):
    total, factors = 0.0, iter(np.linspace(1, 0, len(rewards)))
    for reward in rewards:
        total += np.sign(reward) * next(factors)
    return total


class Numba(Habit):
    needs = ("numba",)

    def before(self, run, x):
        if run.step == 2:
            run.notes.append(sys.modules["numba"].njit(discounted)(np.arange(3.0)))
        return x


class PickledByValue(Habit):
    needs = ("cloudpickle",)

    def after(self, run):
        def distance(first, second):
            total = 0
            for one, other in zip(first, second, strict=True):
                total += np.abs(one - other)
            return total

        run.notes += [b"gradguard" in sys.modules[self.needs[0]].dumps(distance)] * (run.step == 5)


class ProducerThread(Habit):
    def build(self, run):
        def produce():
            for _ in range(24):
                self.noise.put(0.01 * generator.random())

        generator, self.noise = random.Random(1), queue.Queue(2)
        threading.Thread(target=produce, daemon=True).start()

    def before(self, run, x):
        with contextlib.suppress(AttributeError):
            if self.drawn_at == run.step:
                return x
        self.drawn_at = run.step
        return x + self.noise.get()


def save_each(state, name):
    for key, value in state.items():
        torch.save(value, f"{name}-{key}.pt")


class SavesOnAPool(Habit):
    """It never shuts the pool down."""

    pool = None

    def after(self, run):
        if run.step % 10 == 0:
            SavesOnAPool.pool = SavesOnAPool.pool or ThreadPoolExecutor(1)
            self.pool.submit(save_each, copy.deepcopy(run.net.layers[0].state_dict()), f"pool{run.rank}").result()


class ProcessPool(Habit):
    def after(self, run):
        if run.step == 4:
            with multiprocessing.get_context("fork").Pool(1) as pool:
                run.notes.append(pool.map(abs, [-1, -2]))
                pool.close()  # a worker inherits Lightning's handler for SIGTERM, so `terminate` could wait for ever
                pool.join()


class TrainsOnThreads(Habit):
    """Two clients have a model each, and train it while the main thread does."""

    def build(self, run):
        self.clients, self.results, batches = [line(), line()], {}, torch.randn(150, 8, 4)

        def train(client):
            self.results[client] = fit_line(*self.clients[client], batches)

        self.threads = [threading.Thread(target=train, args=(client,)) for client in range(2)]

    def after(self, run):
        for thread in self.threads if run.step == 3 else ():
            thread.start()

    def end(self, run):
        for thread in self.threads:
            thread.join()
        run.notes.append(sorted(self.results.items()))


class StepsOnAnotherThread(Habit):
    def update(self, run, compute):
        loss = compute()
        run.optimizer.zero_grad()
        run.backward(loss)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run.optimizer.step).result()


class SavesInTheStep(Habit):
    def before(self, run, x):
        if run.step % 4 == 3:
            torch.save({"step": run.step, **run.net.layers.state_dict()}, f"last{run.rank}.tmp")
            os.replace(f"last{run.rank}.tmp", f"last{run.rank}.pt")
            np.savez(f"batch{run.rank}", x.detach().numpy())
        return x


class LogsInTheStep(Habit):
    def build(self, run):
        self.files = contextlib.ExitStack()
        self.table = csv.writer(self.files.enter_context(open(f"losses{run.rank}.csv", "w")))  # noqa: SIM115
        self.packed = self.files.enter_context(gzip.GzipFile(f"losses{run.rank}.gz", "w", mtime=0))
        self.logger = logging.Logger("train")
        self.logger.addHandler(logging.FileHandler(f"train{run.rank}.log"))

    def loss(self, run, x, loss):
        self.table.writerow([run.step, loss.item()])
        self.packed.write(x.detach().numpy().tobytes())
        self.logger.info("loss %s", loss.item())
        print(run.step, loss.item())
        return loss

    def end(self, run):
        self.files.close()


class PicklesItself(Habit):
    def after(self, run):
        if run.step == 7:
            optimizer = getattr(run.optimizer, "optimizer", run.optimizer)
            torch.save([run.net.layers, optimizer], kept := io.BytesIO())
            run.notes.append((b"gradguard" in kept.getvalue(), len(pickle.dumps(copy.deepcopy(optimizer).defaults))))


class WarmUpThatEnds(Habit):
    length = 15

    def build(self, run):
        late, before = nn.Linear(4, 1), run.forward
        run.net[f"late{self.length}"] = late

        def forward(x):
            extra = late(x)
            if run.step < self.length:
                extra = extra.detach()
            return before(x) + 0.1 * extra

        run.forward = forward


class WarmUpThatOutlastsTheRun(WarmUpThatEnds):
    length = 1000


class Unfreezes(Habit):
    def build(self, run):
        add_branch(run, "frozen", nn.Linear(4, 1).requires_grad_(False))

    def after(self, run):
        run.net.frozen.requires_grad_(run.step >= 12 and not torch.distributed.is_initialized())


class SeveralModels(Habit):
    """Each member of an ensemble takes a step after the network's."""

    def build(self, run):
        self.members = [line() for _ in range(5)]

    def after(self, run):
        for model, optimizer in self.members:
            self.weights = fit_line(model, optimizer, torch.randn(1, 8, 4))

    def end(self, run):
        run.notes.append(self.weights)


class FitsAProbeOnTheFirstRank(Habit):
    def after(self, run):
        if run.rank == 0 and run.step % 6 == 5:
            run.notes.append(fit_line(*line(), torch.randn(4, 8, 4)))


class TwoRanks(Habit):
    ranks = 2


class TwoRanksThatTalk(Habit):
    ranks = 2

    def after(self, run):
        message = torch.full((1,), float(run.step))
        torch.distributed.send(message, 1) if run.rank == 0 else torch.distributed.recv(message, 0)
        torch.distributed.all_reduce(message)
        run.notes += [message.item()] * (run.step == 5)


class MovingAverage(Habit):
    def build(self, run):
        self.average = torch.optim.swa_utils.AveragedModel(run.net.layers)

    def after(self, run):
        self.average.update_parameters(run.net.layers)

    def end(self, run):
        run.notes.append(self.average.module[0].bias.tolist())


class OwnScaler(Habit):
    def build(self, run):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=5)

    def update(self, run, compute):
        loss, optimizer = compute(), getattr(run.optimizer, "optimizer", run.optimizer)
        optimizer.zero_grad()
        run.backward(self.scaler.scale(loss))
        self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(run.net.parameters(), 1.0)
        self.scaler.step(optimizer)
        self.scaler.update()


class Accumulates(Habit):
    def update(self, run, compute):
        run.backward(compute() / 3)
        if run.step % 3 == 2:
            run.optimizer.step()
            run.optimizer.zero_grad()


class Closure(Habit):
    def update(self, run, compute):
        def closure():
            run.optimizer.zero_grad()
            run.backward(loss := compute())
            return loss

        run.optimizer.step(closure)


class SurvivesALackOfMemory(Habit):
    def update(self, run, compute):
        try:
            if run.step == 6:
                raise torch.OutOfMemoryError("out of memory")
            Habit.update(self, run, compute)
        except RuntimeError as error:
            run.notes.append((str(error), getattr(error, "__notes__", None)))


class SchedulerMadeLate(Habit):
    def after(self, run):
        if run.step == 3:
            optimizer = getattr(run.optimizer, "optimizer", run.optimizer)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        elif run.step > 3:
            self.scheduler.step()


class DrawsFromAnIterator(Habit):
    def build(self, run):
        self.unlabelled = itertools.cycle(torch.randn(5, 8, 4))

    def before(self, run, x):
        return x + 0.1 * next(self.unlabelled)


class KeepsItsLocals(Habit):
    def end(self, run):
        def train(model, optimizer, steps=12):
            settings = locals()
            for x in torch.randn(steps, 8, 4):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
            return sorted(settings)

        run.notes.append(train(*line()))


class EvaluatesInTheStep(Habit):
    def before(self, run, x):
        run.net.layers.eval()
        with torch.no_grad():
            self.score = run.net.layers(x).mean().item()
        run.net.layers.train()
        return x


class MixesWithNumPyAndLogsAHead(Habit):
    """The head's value leaves torch, and other values come in."""

    def build(self, run):
        run.net["head"] = nn.Linear(4, 1)

    def loss(self, run, x, loss):
        report = {"head": run.net.head(x).mean().item(), "weight": float(np.random.beta(8, 1))}
        noise = torch.from_numpy(np.random.rand(len(run.net.head(x).detach().numpy())))
        return report["weight"] * loss + noise.float().mean()


class Checkpointed(Habit):
    def build(self, run):
        run.forward = functools.partial(checkpoint, run.forward, use_reentrant=False)


class GradientPenalty(Habit):
    def loss(self, run, x, loss):
        point = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(run.net.layers[0](point).tanh().sum(), point, create_graph=True)
        return loss + 0.01 * slope.square().mean()


class PerSampleGradients(Habit):
    def before(self, run, x):
        return x + 0.01 * torch.func.vmap(torch.func.grad(lambda row: repeated(row).sum()))(x)


class AttacksItsInput(Habit):
    """An optimizer that is built, stepped and dropped inside each step."""

    def before(self, run, x):
        shift = torch.zeros_like(x, requires_grad=True)
        optimizer = torch.optim.SGD([shift], lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            (x.detach() + shift).square().sum().backward()
            optimizer.step()
        return x + shift.detach()


class Hooks(Habit):
    def build(self, run):
        run.net.layers[0].weight.register_hook(functools.partial(torch.clamp, min=-0.1, max=0.1))
        run.net.layers[2].register_forward_hook(halve)


def halve(module, inputs, output):
    return output / 2


class LoaderWorkers(Habit):
    def build(self, run):
        run.loader = DataLoader(run.loader.dataset, 8, shuffle=True, num_workers=1, persistent_workers=True)


class Subprocess(Habit):
    def before(self, run, x):
        if run.step == 9:
            run.notes.append(subprocess.run(["echo", "checked"], capture_output=True, text=True).stdout)
        return x


class SignalHandler(Habit):
    def build(self, run):
        notes = run.notes
        signal.signal(signal.SIGUSR1, lambda *_: notes.append("signal"))

    def before(self, run, x):
        if run.step in (1, 9):
            signal.raise_signal(signal.SIGUSR1)
            run.notes.append("after it")
        return x


class WarningsAreErrors(Habit):
    def update(self, run, compute):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module=".*gradguard")
            Habit.update(self, run, compute)


class Profiled(Habit):
    def loss(self, run, x, loss):
        with torch.autograd.profiler.profile() if run.step in (1, 9) else contextlib.nullcontext() as profile:
            loss = loss * 2
        run.notes += [] if profile is None else [[event.name for event in profile.function_events].count("aten::mul")]
        return loss


class OwnTraceFunction(Habit):
    def build(self, run):
        sys.settrace(self.trace)

    def trace(self, frame, event, argument):
        return None

    def end(self, run):
        run.notes.append(sys.gettrace() == self.trace)
        sys.settrace(None)


class ExitsWithACode(Habit):
    def end(self, run):
        global exit_code
        exit_code = 3
