"""One fault is planted among decoys in a random graph, and its line must come back."""

import itertools
import runpy
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.harness import SEEDED, Model, batches, fit, has_related

SOUND = [
    "{new} = {a}.tanh()",
    "{new} = ({a} * {b}).sin()",
    "{new} = {a} + {b}.flip(1)",
    "{new} = model.mix({a})",
    "{new} = {a}.softmax(1) - {b}",
    "{new} = F.layer_norm({a} + x, (4,))",
    "{new} = torch.cat([{a}, {b}], 1)[:, ::2]",
    "{new} = F.dropout({a}, 0.1)",
    "{new} = ({a}.square() + 1).sqrt()",
    # These look guilty, and are harmless.
    "{new} = ({a} + x.new_tensor([0, 0, 0, -torch.inf])).softmax(1)",
    "{new} = torch.where(x > 0, x.log(), 0) + {a}",
    "{new} = {a} + (x / 0).nan_to_num(0, 0, 0)",
    "{new} = ({a} + 1).mul_(0.5)",
    "{new} = {a} + {b}.detach()",
    "{new} = {a} * ({b} > 0)",
    "{new} = {a} + 0; model.log('seen', {b}.mean().item())",
    "{new} = {a}.clone(); {new}[:, 0] = 0",
]
# `gate` is 0 in one row of the last batch, and 1 elsewhere.
NONFINITE = {
    "{new} = (({a}.square() + 1) * gate).log()": ("nonfinite_forward", "log"),
    "{new} = ({a}.square() + 1) / gate": ("nonfinite_forward", "div"),
    "{new} = ({a}.sigmoid() + 200 * (1 - gate)).exp()": ("nonfinite_forward", "exp"),
    "{new} = ({a}.sigmoid() + 2 * gate - 2).sqrt()": ("nonfinite_forward", "sqrt"),
    "{new} = (({a}.square() + 1) * gate).sqrt()": ("nonfinite_backward", "sqrt"),
    "{new} = (({a}.square() + 1) * gate) ** 0.3": ("nonfinite_backward", "pow"),
    "{new} = (1 - {a}.sigmoid() * gate).acos()": ("nonfinite_backward", "acos"),
}
WRITES = ["saved.mul_(2)", "saved[0] = 0", "saved.detach()[:, 1].zero_()", "F.relu(saved.T, inplace=True)"]
CUTS = ["{a}.detach()", "({a} > 0).float()", "x * {a}.sum().item()", "x.new_tensor({a}.tolist())", "{a}.data + 1"]

index = st.integers(0, 100)
chains = st.lists(st.tuples(st.sampled_from(SOUND), index, index), max_size=6)
_programs = itertools.count()


def lines_of(chain, prefix, first):
    names, lines = [first], []
    for template, a, b in chain:
        names.append(f"{prefix}{len(names)}")
        lines.append(template.format(new=names[-1], a=names[-2], b=names[(a + b) % (len(names) - 1)]))
    return lines, names[-1]


def train(before, planted, after, *, bypass=True):
    head, last = lines_of(before, "a", "start")
    tail, end = lines_of(after, "b", "planted")
    middle = [line.format(new="planted", a=last) for line in planted]
    body = ["x, gate = batch", "start = model.net(x)", *head, *middle, *tail]
    body.append(f"return {end}.sin().mean()" + (" + planted.mean()" if bypass else ""))
    source = "import torch\nimport torch.nn.functional as F\ndef step(model, batch):\n    " + "\n    ".join(body) + "\n"
    path = Path(f"program{next(_programs)}.py").absolute()
    path.write_text(source)
    data = [(x, torch.ones(8, 1)) for x, _ in batches(3)]
    data[2][1][5] = 0
    torch.manual_seed(0)
    return fit(Model(runpy.run_path(str(path))["step"], net=nn.Linear(4, 4), mix=nn.Linear(4, 4)), data)


@SEEDED
@given(chains, st.sampled_from(sorted(NONFINITE)), chains)
def test_planted_nan_comes_back(before, fault, after):
    kind, op = NONFINITE[fault]
    finding = train(before, [fault + "  # origin"], after).located(kind)
    assert (finding.origin.op, finding.batch_idx) == (op, 2)
    assert finding.samples == (5,)


@SEEDED
@given(chains, chains)
def test_no_fault_gets_silence(before, after):
    train(before, ["{new} = {a} * gate"], after).assert_silent()


@SEEDED
@given(chains, st.sampled_from(WRITES), chains)
def test_planted_write_comes_back(before, write, after):
    planted = [
        "saved = {a}.exp()  # related",
        "twin = {a} * 2; twin.add_(1)",
        write + "  # origin",
        "{new} = saved + twin",
    ]
    assert has_related(train(before, planted, after).located("inplace_conflict"))


@SEEDED
@given(chains, st.sampled_from(CUTS), chains)
def test_planted_cut_comes_back(before, cut, after):
    outcome = train(before, ["{new} = " + cut + "  # origin"], after)
    assert "net.weight" in outcome.located("graph_cut").parameters
