"""`show` and `report`, and what all commands share."""

import dataclasses
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from lightning_gradguard.finding import Finding, Span
from lightning_gradguard.report import files
from lightning_gradguard.serialization import to_json
from tests.cli.programs import fail, source

FINDING = Finding("graph_cut", "warning", "the loss is cut", "stay in torch", "observed", global_step=10)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def count(self, css_class):
        return sum(attributes.get("class") == css_class for _, attributes in self.tags)


def stored(**changes):
    return files.save(dataclasses.replace(FINDING, **changes), Path("logs/version_0/gradguard"))


def test_show_prints_one_finding_from_its_file_or_folder(gradguard):
    path = stored()
    assert gradguard("show", path) == gradguard("show", path.parent) == gradguard("show", "logs")
    assert "help: stay in torch" in gradguard("show", path).out
    assert json.loads(gradguard("show", path, "--json").out)["kind"] == "graph_cut"


def test_show_lists_a_run_by_step(gradguard):
    stored(), stored(global_step=9, kind="gradient_spike")
    listing = gradguard("show", "logs").out
    assert listing.index("[gradient_spike]") < listing.index("[graph_cut]") < listing.index("2 findings")
    records = json.loads(gradguard("show", "logs", "--json").out)
    assert [record["global_step"] for record in records] == [9, 10]
    assert all(Path(record["path"]).is_file() for record in records)


def test_a_folder_with_no_findings_is_no_error_but_a_missing_one_is(gradguard):
    assert gradguard("show", ".", "--json") == (0, "[]\n", "")
    assert gradguard("show", "absent") == (2, "", "gradguard: absent does not exist\n")
    assert gradguard("report", ".").code == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"schema": 1, "ki', "truncated"),
        ("[1]", "not a finding"),
        ('{"schema": 99}', "upgrade"),
        (to_json(dataclasses.replace(FINDING, evidence=3)), "`evidence` is missing or malformed"),
        (
            to_json(dataclasses.replace(FINDING, origin=Span("a", 1, end_line=10**9, source=("x",), source_start=1))),
            "outside",
        ),
        (json.dumps(json.loads(to_json(FINDING)) | {"global_step": float("inf")}), "`global_step`"),
        ("[" * 200_000, "nested"),
        (" " * (2**24 + 1), "larger than 16 MiB"),
    ],
    ids=["truncated", "foreign", "newer", "malformed", "endless", "infinite", "deep", "oversize"],
)
def test_one_bad_file_is_named_and_the_rest_are_shown(gradguard, content, message):
    stored()
    stored(global_step=1).write_text(content)
    result = gradguard("show", "logs")
    assert result.code == 2
    assert message in result.err
    assert "the loss is cut" in result.out


def test_damaged_evidence_costs_only_its_own_section_of_the_report(gradguard):
    stored(), stored(global_step=1, summary="damaged", evidence={"path": [None]})
    result = gradguard("report", "logs")
    assert result.code == 2 and len(result.err.splitlines()) == 1 and "step1-" in result.err
    assert "the loss is cut" in Page("logs/report.html").text


def test_text_that_the_terminal_cannot_encode_is_escaped():
    stored(summary="\u5bfe\u6570")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(
        [sys.executable, "-m", "lightning_gradguard", "show", "logs"], capture_output=True, env=environment
    )
    assert done.returncode == 0 and rb"\u5bfe\u6570" in done.stdout


def test_help_gives_the_exit_codes_and_a_bad_call_exits_2(gradguard):
    for command in ("show", "replay", "report", "explain"):
        result = gradguard(command, "--help")
        assert result.code == 0
        assert "exit codes:" in result.out
    assert [gradguard().code, gradguard("replay", ".").code, gradguard("mend").code] == [2, 2, 2]


@pytest.mark.unsimulated(reason="the simulation imports torch in every process")
def test_reading_commands_import_no_torch():
    stored()
    calls = "[main(['show', 'logs']), main(['report', 'logs']), main(['explain', 'graph_cut'])]"
    script = f"import sys; from lightning_gradguard.cli import main; print({calls}, 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.endswith("[0, 0, 0] False\n")


def test_the_report_of_a_real_run(program, gradguard):
    folder = fail(program(source()).Model())
    assert gradguard("report", folder) == (0, f"{folder / 'report.html'}\n", "")
    page = Page(folder / "report.html")
    for expected in ("batch.log()", "Where the values went", "Gradient norm by module", "step 2: inf, fault"):
        assert expected in page.text.replace("nan, fault", "inf, fault")
    assert not any(name in ("src", "href") for _, attributes in page.tags for name in attributes)


def test_plots_mark_events_and_survive_odd_numbers(gradguard):
    history = {
        "global_step": [0, 1, 2, 3, 4],
        "optimizer": [0] * 5,
        "loss": [-1.7e308, 1.7e308, None, "-inf", "nan"],
        "norm": [5e-324, "inf", 1e299, 1.0, "nan"],
        "scale": [None] * 5,
        "event": [None, "overflow", "spike", "skipped", "fault"],
    }
    norms = {"global_step": [0, 1, 2, 3, 4], "norms": {"encoder": [0.0, "inf", 1e300, None, 5e-324]}}
    assert gradguard("report", stored(evidence={"history": history, "module_norms": norms}), "-o", "p").code == 0
    page = Page("p")
    assert [page.count(f"rule {event}") for event in history["event"][1:]] == [2] * 4
    assert (page.count("series"), page.count("bad"), page.count("none")) == (2, 2, 1)
    assert not any("nan" in a.get("d", "") or "inf" in a.get("d", "") for _, a in page.tags)


def test_names_and_source_stay_text(gradguard):
    markup = '"><blink>{{ 7 * 7 }}'
    span = Span(markup, 1, markup, markup, markup, label=markup, end_line=1, source=(markup,), source_start=1)
    evidence = {
        markup: markup,
        "path": [dict.fromkeys(("file", "line", "module", "op", "source"), markup)],
        "history": {"global_step": [markup], "optimizer": [markup], "loss": [1.0], "event": [markup]},
        "module_norms": {"global_step": [markup], "norms": {markup: [1.0]}},
    }
    fields = dict.fromkeys(("summary", "help", "severity", "certainty", "replacement"), f"`{markup}` {markup}")
    stored(), stored(origin=span, evidence=evidence, **fields)
    assert gradguard("report", "logs").code == 0
    page = Page("logs/report.html")
    assert markup in page.text
    assert not {"blink", "script"} & {tag for tag, _ in page.tags}
