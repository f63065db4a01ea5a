"""The diagnostic's text, and finding.json."""

import io
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_gradguard import Finding
from lightning_gradguard.finding import Span, text
from lightning_gradguard.report import files
from tests.harness import DEVICE, Model, batches, fit, mse, reports

PROGRAM = """\
def step(model, batch):
    gate = model.net(batch[0]).sigmoid()
    gate += 1
    return gate.mean()
"""
EXPECTED = f"""\
error[inplace_conflict]: a tensor was changed in place after autograd saved it
  --> program.py:3:5
   |
 1 | def step(model, batch):
 2 |     gate = model.net(batch[0]).sigmoid()
   |            ----------------------------- `sigmoid` saves its output for backward
 3 |     gate += 1
   |     ^^^^^^^^^ `add_` overwrites it
 4 |     return gate.mean()
   |
   = tensor: f32[8,1] on {torch.empty(0, device=DEVICE).device}, saved at version 0, now at version 1
   = when:   epoch 0, batch 0, global step 0
   = note:   the gradient of `sigmoid` is computed from its output, whose earlier values are lost

help: write the result to a new tensor
   |
 3 -     gate += 1
 3 +     gate = gate + 1
   |
report:  gradguard/step0-rank0-inplace_conflict/finding.json
explain: gradguard explain inplace_conflict"""


def step_from(source, filename):
    namespace = {}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["step"]


def from_file(source):
    Path("program.py").write_text(source, encoding="utf-8")
    return Model(step_from(source, str(Path("program.py").absolute())))


def test_whole_diagnostic():
    outcome, (start, rest) = fit(from_file(PROGRAM)), EXPECTED.split("help:")
    help, pointers = rest.split("\nreport:")
    assert outcome.error.__notes__ == [f"\n{start}report:{pointers}\nhelp:{help}"]
    assert str(outcome.alarms[0]) == EXPECTED.replace("report:" + pointers.partition("\n")[0] + "\n", "")


def test_diagnosis_is_printed_when_a_custom_excepthook_might_drop_the_note(capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", lambda *_: None)
    fit(from_file(PROGRAM))
    assert EXPECTED in capsys.readouterr().err


def test_with_no_source_it_names_the_line_and_the_op():
    note = fit(Model(step_from(PROGRAM, "<stdin>"))).error.__notes__[0]
    assert "line 3, in `step` (no source): `add_` overwrites it" in note and "^" not in note


def test_underline_follows_wide_characters_and_tabs():
    outcome = fit(from_file("def step(model, batch):\n\t損失 = 'é'; return model.net(batch[0]).mean() / 0\n"))
    lines = text.render(outcome.guard.findings[0]).splitlines()
    at = next(index for index, line in enumerate(lines) if "損失" in line)
    assert lines[at + 1].index("^") == lines[at].index("model") + 2


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(False, "", False), (True, "", True), (True, "1", False)]
)
def test_one_write_with_colour_only_on_a_terminal(terminal, no_color, coloured, monkeypatch):
    writes = []

    class Stream(io.StringIO):
        def write(self, message):
            writes.append(message)

        def isatty(self):
            return terminal

    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Stream())
    fit(Model(), batches(spoil=2))
    (diagnostic,) = [message for message in writes if "nonfinite_input" in message]
    assert "help" in diagnostic and ("\x1b[" in diagnostic) == coloured


def test_users_text_cannot_steer_the_terminal():
    hostile = "a\x1b[2J\nerror[fake]"
    span = Span(hostile, 1, hostile, module=hostile, label=hostile, source=(hostile,), source_start=1, end_line=1)
    finding = Finding("graph_cut", "error", hostile, hostile, "observed", origin=span, parameters=(hostile,))
    rendered = text.render(finding)
    assert "\x1b" not in rendered and "\nerror[fake]" not in rendered


def test_finding_json_is_strict_and_opens_whole():
    finding = fit(Model(lambda m, b: mse(m, b) / (m.index - 2)), logger=CSVLogger("logs")).guard.findings[0]
    (path,) = reports("logs/lightning_logs/version_0/gradguard")
    fields = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (fields["schema"], fields["kind"], fields["batch_idx"], fields["origin"]["op"]) == (
        1,
        finding.kind,
        2,
        "div",
    )
    assert text.render(files.load(path)) == text.render(finding)
    assert [entry.name for entry in path.parent.parent.iterdir()] == ["step2-rank0-nonfinite_forward"]


def test_later_run_does_not_overwrite_an_earlier_finding():
    for row in (1, 2):
        fit(Model(), batches(spoil=2, row=row))
    assert [json.loads(path.read_text())["samples"] for path in reports()] == [[1], [2]]


def test_error_survives_pickling():
    error = fit(Model(), batches(spoil=2)).error
    assert pickle.loads(pickle.dumps(error)).finding.summary == error.finding.summary
