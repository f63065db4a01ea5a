"""What losses are given, judged by the ops that made it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import LoopGuard
from tests.harness import DEVICE, Model, assert_untouched, batches, fit, line_of, loader

KIND = "loss_input_mismatch"


def parts():
    return {"net": nn.Linear(4, 1), "head": nn.Linear(4, 4), "conv": nn.Conv1d(1, 3, 1)}


def labels(x):
    return x.argmax(1)


def each_position(x):
    return x[:, None].expand(-1, 4, -1)


def bits(x):
    return (x > 0).float()


MISTAKES = {
    "softmax": lambda m, x, y: F.cross_entropy(m.head(x).softmax(1).float().view(-1, 4), labels(x)),
    "sigmoid": lambda m, x, y: F.binary_cross_entropy_with_logits(torch.sigmoid(m.net(x)).squeeze(1), bits(y[:, 0])),
    "sigmoid twice": lambda m, x, y: F.binary_cross_entropy(m.net(x).sigmoid().sigmoid(), bits(y)),
    "softmax, then log_softmax": lambda m, x, y: F.nll_loss(m.head(x).softmax(1).log_softmax(1), labels(x)),
    "probabilities to nll": lambda m, x, y: F.nll_loss(F.softmax(m.head(x), 1), labels(x)),
    "scores to nll": lambda m, x, y: F.nll_loss(F.dropout(m.head(x).relu()), labels(x)),
    "probabilities to kl": lambda m, x, y: F.kl_div(m.head(x).softmax(1), x.softmax(1), reduction="batchmean"),
    "logits as a target": lambda m, x, y: F.cross_entropy(m.head(x), F.linear(x, torch.eye(4).to(x))),
    "normalized over the batch": lambda m, x, y: F.nll_loss(m.head(x).log_softmax(0), labels(x)),
    "as many positions as classes": lambda m, x, y: F.cross_entropy(m.head(each_position(x)), x.argsort(1)),
    "view for permute": lambda m, x, y: F.cross_entropy(m.conv(x[:, None]).view(-1, 3), bits(x).long().flatten()),
    "column minus row": lambda m, x, y: (m.net(x) - y[:, 0]).abs().mean(),
    "row minus a made column": lambda m, x, y: ((m.net(x)[:, 0] - y[:, 0].unsqueeze(1)) ** 2).mean(),
    "advantage": lambda m, x, y: -(m.head(x).log_softmax(1)[:, 0] * (y - y.mean())).mean(),
    "mask with a channel": lambda m, x, y: 1 - (m.conv(x[:, None])[:, :1].sigmoid() * bits(x)).sum(),
    "accuracy": lambda m, x, y: m.net(x).mean() + 0 * (m.net(x).round() == y[:, 0]).float().mean(),
}
INTENTS = {
    "log-probabilities": lambda m, x, y: F.cross_entropy(m.head(x).log_softmax(1), labels(x)),
    "scaled attention": lambda m, x, y: F.cross_entropy(10 * m.head(x).softmax(1), labels(x)),
    "picking": lambda m, x, y: F.nll_loss(m.head(x).softmax(1), labels(x), reduction="none").neg().log().mean(),
    "by hand": lambda m, x, y: F.nll_loss(s := m.head(x), labels(x)) + s.logsumexp(1).mean(),
    "in place": lambda m, x, y: F.nll_loss(m.head(x).softmax(1).clone().log_(), labels(x)),
    "permuted": lambda m, x, y: F.cross_entropy(m.head(each_position(x)).transpose(1, 2), x.argsort(1)),
    "flattened": lambda m, x, y: F.cross_entropy(m.head(each_position(x)).view(-1, 4), x.argsort(1).flatten()),
    "both ways": lambda m, x, y: F.cross_entropy(F.linear(m.head(x), x).T, torch.arange(8, device=x.device)),
    "ranking": lambda m, x, y: (1 - m.net(x) + m.net(-x)[:, 0]).relu().mean(),
    "kernel": lambda m, x, y: -(-(m.net(x) - y[:, 0]).square()).exp().mean(),
    "energy distance": lambda m, x, y: (m.net(x)[:, 0][:, None] - y[:, 0]).abs().mean(),
    "diagonal": lambda m, x, y: (m.net(x) - y[:, 0]).square().diagonal().mean(),
    "masked pairs": lambda m, x, y: ((m.net(x) - y[:, 0]).square() * torch.eye(8).to(x)).sum(),
}


def model_for(loss):
    return Model(lambda model, batch: loss(model, *batch), **parts())


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_told_once_with_its_line(name):
    (finding,) = fit(model_for(MISTAKES[name]), batches(3)).alarms
    assert (finding.kind, finding.severity) == (KIND, "warning") and f'"{name}"' in line_of(finding.origin)


@pytest.mark.parametrize("name", INTENTS)
def test_look_alike_is_left_alone(name):
    assert_untouched(lambda: model_for(INTENTS[name]), batches(3))


def test_term_that_starts_late():
    def loss(model, x, y):
        return MISTAKES["softmax"](model, x, y) if model.index > 30 else model.head(x).square().mean()

    assert fit(model_for(loss), batches(45)).alarms[0].kind == KIND


def test_validation_alone_has_the_mistake():
    class Validated(Model):
        def validation_step(self, batch, batch_idx):
            self.log("score", (self.net(batch[0]) - batch[1][:, 0]).square().mean())  # origin

    fit(Validated(), validation=loader(batches(2, seed=5))).located(KIND)


def test_plain_loop():
    net = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)).to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with LoopGuard() as guard:
        for x in torch.randn(3, 8, 4, device=DEVICE):
            guard.begin_step(x)
            optimizer.zero_grad()
            scores = net(x)  # origin
            F.cross_entropy(scores, labels(x)).backward()
            optimizer.step()
    (finding,) = guard.findings
    assert finding.kind == KIND and "# origin" in line_of(finding.origin) and finding.origin.module == "net.1"


def test_following_keeps_attention_on_its_fast_path():
    def build():
        def step(model, batch):
            with torch.no_grad():
                target = model.teacher[0].eval()(batch[0].repeat(1, 16).view(8, 4, 16))
            model.teacher[0].train()
            return (model.net(batch[0]) - 1e3 * target[:, 0, :1]).square().mean()

        return Model(step, teacher=[nn.TransformerEncoderLayer(16, 2, 8, batch_first=True, device=DEVICE)])

    assert_untouched(build)
