"""`gradguard replay`: 1 while the fault is there, 0 once it is mended, and 2 whenever it cannot tell."""

import io
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from tests.cli.programs import LOG, SAFE_LOG, fail, positive, source, with_a_zero


@pytest.fixture
def replay(gradguard):
    return lambda *options, model="program:Model": gradguard("replay", "reports", "--model", model, *options)


def test_recurs_with_its_line_and_clock_then_passes_once_fixed(program, replay):
    fail(program(source()).Model())
    result = replay()
    assert result.code == 1
    assert LOG in result.out
    assert "epoch 0, batch 2, global step 2" in result.out
    program(source(SAFE_LOG))
    assert replay() == (0, "replay: the failure did not recur: 1 step ran and passed\n", "")


def test_the_step_sees_all_that_it_saw_in_the_run(program, replay):
    step = """
        self.seen.append(batch_idx)
        self.temperature *= 0.5
        draws = torch.rand(()).item(), random.random(), np.random.rand(), self.rng.random()
        state = self.temperature, list(self.seen), self.norm.running_mean.tolist(), self.net.weight.tolist()
        clock = self.current_epoch, self.global_step, batch_idx, self.trainer.estimated_stepping_batches
        with open("seen", "a") as file:
            print(draws, state, clock, batch.tolist(), torch.is_autocast_enabled("cpu"), file=file)
        loss = self.net(self.norm(batch)).square().mean()
        return loss / (0 if (self.current_epoch, batch_idx) == (1, 3) else 1)
    """
    init = "self.temperature, self.seen, self.rng, self.norm = 1.0, [], np.random.default_rng(), nn.BatchNorm1d(4)"
    methods = "def on_after_batch_transfer(self, batch, index):\n    return batch * 2"
    module = program(source(step, init=init, methods=methods)).Model()
    fail(module, positive(), max_epochs=3, accumulate_grad_batches=2, precision="bf16-mixed")
    with open("seen", "r+") as file:
        window = file.readlines()[6:8]
        file.truncate(0)
    assert replay().code == 1
    with open("seen") as file:
        assert file.readlines()[:2] == window


def test_a_fix_to_a_constructor_setting_is_not_undone(program, replay):
    step = "return self.net((batch + self.eps).log()).square().mean()"
    fail(program(source(step, init="self.eps = 0.0")).Model())
    program(source(step, init="self.eps = 1e-06"))
    result = replay()
    assert result.code == 0
    assert "`eps` is 1e-06 as your code sets it, and was 0.0 in the run" in result.out


def test_state_from_a_hook_is_put_back_unless_kept(program, replay):
    step, init = "return (self.net(batch) / self.temperature).square().mean()", "self.temperature = 2.0"
    methods = "def on_train_batch_end(self, outputs, batch, batch_idx):\n    self.temperature -= 1"
    fail(program(source(step, init=init, methods=methods)).Model(), positive())
    result = replay()
    assert result.code == 1
    assert "`temperature` is put back to 0.0, from 2.0" in result.out
    assert replay("--keep", "temperature").code == 0


def test_a_batch_of_the_users_own_class_keeps_its_methods(program, replay):
    top = """
        @dataclasses.dataclass
        class Clips:
            wave: torch.Tensor
            def decibels(self):
                return self.wave.log()
    """
    module = program(source("return self.net(batch['audio'].decibels()).square().mean()", top=top))
    fail(module.Model(), collate=lambda rows: {"audio": module.Clips(torch.stack(rows)), "names": ["a"] * len(rows)})
    result = replay()
    assert result.code == 1
    assert "return self.wave.log()" in result.out


def test_a_graph_left_by_the_step_before_is_rebuilt(program, replay):
    step, init = "self.h = self.cell(batch, self.h{})\nreturn self.net(self.h).mean()", "self.h = torch.zeros(8, 4)"
    init += "\nself.cell = nn.GRUCell(4, 4)"
    assert fail(program(source(step.format(""), init=init)).Model()).name.endswith("graph_freed")
    assert replay().code == 1
    program(source(step.format(".detach()"), init=init))
    assert replay().code == 0


def test_a_spike_is_judged_against_the_runs_baseline(program, replay):
    data = positive(240)
    data[210] = 9999
    assert fail(program(source("return self.net(batch).square().mean()")).Model(), data).name.endswith("spike")
    assert replay().code == 1
    program(source("return self.net(batch.clamp(max=2)).square().mean()"))
    assert replay().code == 0


def test_a_step_that_the_scaler_skips_is_no_pass(program, replay):
    step = "return (self.net(batch).float() * 0{}).sqrt().mean()"
    fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
    fail(program(source(step.format(""))).Model(), positive(24), plugins=[fp16])
    assert replay().code == 1
    program(source(step.format(" + 1")))
    assert replay().code == 0


def test_a_blamed_callback_must_come_from_the_factory(program, replay):
    top = """
        class Decay(L.Callback):
            def on_before_backward(self, trainer, module, loss):
                with torch.no_grad():
                    module.net.weight.mul_(0.5)
        def build():
            return Model(), [Decay()]
    """
    module = program(source("return self.net(batch.requires_grad_()).mean()", top=top))
    fail(module.Model(), callbacks=[module.Decay()])
    assert replay(model="program.py:build").code == 1
    result = replay()
    assert result.code == 2
    assert "without the callback `Decay`" in result.out


def test_a_pass_without_the_weights_counts_only_with_keep(program, replay):
    init = "self.wide = nn.Linear(300, 300)"
    fail(program(source(init=init)).Model(), guard={"repro_megabytes": 0.1})
    assert replay().code == 1
    program(source(SAFE_LOG, init=init))
    assert replay().code == 2
    assert replay("--keep", "*").code == 0


def test_another_precision_can_be_tried(program, replay):
    fail(program(source("return (self.net(batch) * 0 + 100).exp().mean()")).Model())
    assert replay().code == 1
    assert replay("--precision", "64-true").code == 0


ONE_CYCLE = (
    '[o := torch.optim.SGD(self.parameters(), lr=0.1)], [{"interval": "step", "scheduler": '
    "torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=self.trainer.estimated_stepping_batches)}]"
)
PLATEAU = (
    '{"optimizer": (o := torch.optim.SGD(self.parameters(), lr=0.1)), "monitor": "val_loss", '
    '"lr_scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(o)}'
)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (source(init="self.net = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())"), {}),
        (source(optimizer="torch.optim.LBFGS(self.parameters(), max_iter=2)"), {}),
        (source(optimizer=ONE_CYCLE), {"max_epochs": -1, "max_steps": 3}),
        (source(optimizer=PLATEAU), {}),
        (source().replace("batch, batch_idx", "batch"), {"accumulate_grad_batches": 8}),
        (source(), {"precision": "bf16-true", "gradient_clip_val": 1.0, "gradient_clip_algorithm": "norm"}),
        (source(init="self.save_hyperparameters()\nself.rnn = nn.LSTM(2, 2)"), {}),
    ],
    ids=["lazy", "lbfgs", "one cycle", "plateau", "short window", "bf16 weights", "hyperparameters and an rnn"],
)
def test_other_setups_recur_and_pass(program, replay, text, options):
    fail(program(text).Model(), **options)
    assert replay().code == 1
    program(text.replace(LOG, SAFE_LOG))
    result = replay()
    assert result.code == 0, result


def test_a_compiled_module_and_one_with_a_guard_of_its_own(program, replay):
    top = "from lightning_gradguard import GradGuard\nbuild = lambda: torch.compile(Model(), backend='eager')"
    fail(program(source()).Model())
    program(source(top=top, methods="def configure_callbacks(self):\n    return GradGuard('warn', report_dir='own')"))
    assert replay(model="program:build").code == 1
    assert not Path("own").exists()


def test_a_step_that_cannot_be_replayed_says_why(program, replay):
    fail(
        program(
            source(f"batch = next(dataloader_iter)[0]\n{LOG}").replace("batch, batch_idx", "dataloader_iter")
        ).Model()
    )
    result = replay()
    assert result.code == 2
    assert "`dataloader_iter`" in result.err


def test_a_module_of_the_other_lightning_package(program, replay):
    pytest.importorskip("pytorch_lightning")
    fail(program(source()).Model())
    program(source().replace("import lightning as L", "import pytorch_lightning as L"))
    assert replay().code == 1


@pytest.mark.parametrize(
    ("changed", "model", "message"),
    [
        (source("raise KeyError('typo')"), "program:Model", "raised something other than the stored fault"),
        (source("raise SystemExit(0)"), "program:Model", "raised something other than the stored fault"),
        (source(methods="def on_train_batch_start(self, *_):\n    return -1"), "program:Model", "after 0 steps"),
        (source(SAFE_LOG).replace("net", "other"), "program:Model", "not the model that failed"),
        (source(SAFE_LOG).replace("(4, 1)", "(4, 2)"), "program:Model", "has the shape [2, 4]"),
        (source(top="def build():\n    raise SystemExit(0)"), "program:build", "`build()` raised SystemExit"),
        (source(top="def build():\n    return nn.Linear(4, 1)"), "program:build", "must return a LightningModule"),
        (source(), "program:absent", "has no `absent`"),
        (source(), "absent_module:Model", "could not be imported"),
        (source(), "program", "package.module:factory"),
    ],
    ids=lambda value: "source" if "\n" in value else value,
)
def test_what_did_not_run_is_never_a_pass(program, replay, changed, model, message):
    fail(program(source()).Model())
    program(changed)
    result = replay(model=model)
    assert result.code == 2
    assert message in result.out + result.err


@pytest.mark.parametrize(
    ("step", "op"),
    [
        ("for power in (0, 1):\n    y = (batch**power).log()\nreturn self.net(y).mean()", "log"),
        ("for power in (0, 1):\n    y = (self.net.weight.abs() * batch**power).sqrt()\nreturn y.mean()", "sqrt"),
        ("power = 1\ny = self.net(batch).exp()\ny += 1\nreturn y.mean()", "add_"),
    ],
    ids=["forward", "backward", "inplace"],
)
def test_pdb_stops_in_the_users_frame_at_the_failing_call(program, replay, monkeypatch, step, op):
    fail(program(source(step)).Model(), with_a_zero())
    monkeypatch.setattr("sys.stdin", io.StringIO("p 'power', power, batch.sum().shape\ncontinue\n"))
    result = replay("--pdb")
    assert result.code == 1
    assert f"stopped before `{op}`" in result.out
    assert "('power', 1, torch.Size([]))" in result.out
