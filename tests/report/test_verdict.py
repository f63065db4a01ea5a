"""What a run says of itself as a whole: at its start, at its end, to its loggers and to CI."""

import logging
import re
from importlib import metadata

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_gradguard import GradGuard, LoopGuard
from lightning_gradguard.cli import main
from tests.harness import Model, batches, column, fit


def with_a_warning(**options):
    return fit(Model(lambda model, batch: (model.net(batch[0]) - batch[1][:, 0]).square().mean()), **options)


def test_first_line_says_what_is_not_covered(caplog):
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        fit(Model(), guard=GradGuard("skip", replay=False))
    logger.removeHandler(caplog.handler)
    (line,) = {message for message in caplog.messages if message.startswith("gradguard")}
    assert line.startswith('gradguard is on, with action="skip"; no step is replayed')


def test_plain_loop_has_a_first_line_too(capsys):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with LoopGuard() as guard:
        for x in torch.ones(2, 2):
            guard.begin_step(x)
            optimizer.zero_grad()
            (weight * x).sum().backward()
            optimizer.step()
    assert capsys.readouterr().err == 'gradguard is on, with action="raise"\n'


def test_warnings_are_summed_up_and_counted(capsys):
    outcome = with_a_warning(logger=CSVLogger("."))
    head, line = capsys.readouterr().err.splitlines()[-2:]
    assert head.startswith("gradguard: this run had 1 warning") and line.startswith("  loss_input_mismatch, at step 0")
    assert column("gradguard/findings") == [1]
    assert re.fullmatch(r"<Finding warning\[loss_input_mismatch\]: .*>", repr(outcome.alarms[0]))


def test_guard_begins_each_fit_with_no_findings():
    first = with_a_warning(guard=(guard := GradGuard())).guard.findings
    fit(Model(), guard=guard)
    assert (len(first), guard.findings) == (1, [])


@pytest.mark.parametrize(("severity", "codes"), [("warning", [0, 1, 1]), ("ERROR", [0, 0, 1])])
def test_show_gives_ci_an_exit_code_and_keeps_runs_apart(severity, codes, capsys):
    runs = [lambda **options: fit(Model(), **options), with_a_warning, lambda **o: fit(Model(), batches(spoil=1), **o)]
    for run, code in zip(runs, codes, strict=True):
        run(logger=CSVLogger("."))
        assert main(["show", "--fail-on", severity]) == code
    assert re.findall(r"== lightning_logs.(version_\d)", capsys.readouterr().out) == ["version_1", "version_2"]


def test_version_and_flags(capsys):
    assert main(["--version"]) == 0 and metadata.version("lightning-gradguard") in capsys.readouterr().out
    assert main(["run", "--help"]) == 0 and "a kind whose warnings end the run" in capsys.readouterr().out
