"""The advice on each way in which an op stops being finite."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuard
from tests.checks.cures import advised, assert_trains
from tests.harness import DEVICE, Model, batches, fit, fp16, mse

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

PRECISIONS = {"fp32": "32-true", "fp16": "16-true", "bf16": "bf16-true", "fp64": "64-true"}
INF = math.inf


def through(term):
    """``term`` gets the output of a layer, with 8 rows and 3 columns, and is added to an ordinary loss."""

    def step(model, batch):
        z = model.net(batch[0])
        return (z - batch[1]).float().square().mean() + term(z).float().tanh().mean()

    return Model(step, lambda m: torch.optim.SGD(m.parameters(), lr=0.02), net=nn.Linear(4, 3))


def help_on(term, words, **options):
    def step(model, batch):
        return term(model.net(batch[0])).float().mean()

    outcome = fit(Model(step, net=nn.Linear(4, 3)), batches(2), **options)
    assert outcome.alarms, outcome.describe()
    assert outcome.alarms[0].kind in ("nonfinite_forward", "nonfinite_backward"), outcome.describe()
    return advised(outcome, outcome.alarms[0].kind, words).help


def assert_cures(term, **options):
    """`tanh` would hide an infinity, so the term is also held to be finite."""

    def checked(z):
        value = term(z)
        assert value.isfinite().all()
        return value

    assert_trains(through(checked), batches(2), **options)


def at(value, z):
    """This value everywhere, with the slope of ``z``."""
    return z - z.detach() + value


def first(z):
    return torch.arange(z.shape[1], device=z.device) == 0


def top(z):
    return (torch.arange(len(z), device=z.device) == 0)[:, None].expand_as(z)


def labels(z, value=0):
    return torch.full((len(z),), value, device=z.device)


def eye(z):
    return torch.eye(3, device=z.device)


# The broken term, words of the advice, and terms that follow it with the epsilon that it names.
WITH_EPSILON = {
    "log": (lambda z: at(0, z).log(), "x.clamp_min({}).log()", lambda z, e: at(0, z).clamp_min(e).log()),
    "log of a negative": (lambda z: z.log(), "x.clamp_min({})", lambda z, e: z.clamp_min(e).log()),
    "log1p": (lambda z: at(-1, z).log1p(), "x.clamp_min(-1 + {})", lambda z, e: at(-1, z).clamp_min(-1 + e).log1p()),
    "sqrt": (lambda z: at(0, z).sqrt(), "(x + {}).sqrt()", lambda z, e: (at(0, z) + e).sqrt()),
    "rsqrt": (lambda z: at(0, z).rsqrt(), "(x + {}).sqrt()", lambda z, e: (at(0, z) + e).rsqrt()),
    "sqrt of a negative": (lambda z: z.sqrt(), "x.clamp_min({}).sqrt()", lambda z, e: z.clamp_min(e).sqrt()),
    "pow": (lambda z: at(0, z) ** 0.3, "x.clamp_min({}) ** p", lambda z, e: at(0, z).clamp_min(e) ** 0.3),
    "pow of a negative": (lambda z: z**1.5, "x.clamp_min({}) ** p", lambda z, e: z.clamp_min(e) ** 1.5),
    "division": (lambda z: z / z.relu(), "a / b.clamp_min({})", lambda z, e: z / z.relu().clamp_min(e)),
    "unit vector": (
        lambda z: (z * 0) / (z * 0).norm(dim=1, keepdim=True),
        "F.normalize(x, eps={})",
        lambda z, e: F.normalize(z * 0, eps=e),
    ),
    "signed divisor": (
        lambda z: 1 / (z * first(z)),
        "a / torch.where(b.abs() < {0}, {0}, b)",
        lambda z, e: 1 / torch.where((b := z * first(z)).abs() < e, e, b),
    ),
    "number": (lambda z: z / 0.0, "max(value, {})", lambda z, e: z / max(0.0, e)),
    "acos": (
        lambda z: at(1, z).acos(),
        "x.clamp(-1 + {0}, 1 - {0})",
        lambda z, e: at(1, z).clamp(-1 + e, 1 - e).acos(),
    ),
    "atanh": (lambda z: (z * 9).atanh(), "1 - {})", lambda z, e: (z * 9).clamp(-1 + e, 1 - e).atanh()),
    "erfinv": (lambda z: at(1, z).erfinv(), "1 - {})", lambda z, e: at(1, z).clamp(-1 + e, 1 - e).erfinv()),
    "acosh": (lambda z: at(1, z).acosh(), "x.clamp_min(1 + {})", lambda z, e: at(1, z).clamp_min(1 + e).acosh()),
    "acosh below 1": (lambda z: z.acosh(), "x.clamp_min(1 + {})", lambda z, e: z.clamp_min(1 + e).acosh()),
    "logit": (lambda z: at(1, z).logit(), "torch.logit(x, eps={})", lambda z, e: torch.logit(at(1, z), eps=e)),
    "lgamma": (lambda z: at(0, z).lgamma(), "x.clamp_min({})", lambda z, e: at(0, z).clamp_min(e).lgamma()),
    "xlogy": (
        lambda z: torch.xlogy(z, at(0, z)),
        "y.clamp_min({})",
        lambda z, e: torch.xlogy(z, at(0, z).clamp_min(e)),
    ),
    "atan2": (
        lambda z: torch.atan2(at(0, z), at(torch.finfo(z.dtype).tiny ** 0.5 / 4, z)),
        "add `{}` to one input",
        lambda z, e: torch.atan2(at(0, z), at(0, z) + e),
    ),
}


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, precision) for name in WITH_EPSILON for precision in PRECISIONS if precision != "fp64" or name == "acos"],
)
def test_epsilon_that_is_named_suits_the_type(name, precision):
    broken, words, cure = WITH_EPSILON[name]
    help = help_on(broken, "", precision=PRECISIONS[precision])
    epsilon = re.search(r"1e-\d+", help)[0]
    assert words.format(epsilon) in help
    assert_cures(lambda z: cure(z, float(epsilon)), precision=PRECISIONS[precision])


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.x, ctx.slope = x.detach(), slope
        return F.softplus(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope(ctx.x), None


def attention(z, **options):
    layer = nn.MultiheadAttention(3, 1).to(z.device).requires_grad_(False)
    return layer(z, z, z, attn_mask=top(z @ z.T), **options)[0]


def entropy(z, low=-INF, finite=lambda logp: logp):
    logp = z.masked_fill(first(z), low).log_softmax(1)
    return logp.exp() * finite(logp)


def singular(z):
    return at(1000, z[:3])


def ridged(z):
    a = singular(z)
    return a + 1e-4 * a.abs().max().clamp_min(1) * eye(z)


def from_numpy(z):
    return torch.tensor(np.array([1, np.nan, 2], dtype=np.float32), device=z.device)


def half_filled(z, table):
    table[:4] = z[:4]
    return table


def dirty(z):
    """What `torch.empty` gives is left to chance unless this is on."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        return torch.empty(z.shape, device=z.device)
    finally:
        torch.use_deterministic_algorithms(before)


def no_targets(z, **options):
    return F.cross_entropy(z, labels(z, -100), **options)


# The broken term, words of the advice, and a term for each way of following it.
OTHERS = {
    "log of a probability": (
        lambda z: (z - 200).sigmoid().log(),
        "start from the logits",
        lambda z: F.logsigmoid(z - 200),
        lambda z: (z * 200).log_softmax(1),
        lambda z: F.binary_cross_entropy_with_logits(z - 200, torch.ones_like(z)),
    ),
    "log1p of a probability": (lambda z: (-(z + 99).sigmoid()).log1p(), "logsigmoid", lambda z: F.logsigmoid(-z - 99)),
    "log1p below -1": (lambda z: (z - 3).log1p(), "x.clamp_min(0)", lambda z: (z - 3).clamp_min(0).log1p()),
    "length": (
        lambda z: at(0, z).square().sum(1).sqrt(),
        "vector_norm",
        lambda z: torch.linalg.vector_norm(at(0, z), dim=1),
    ),
    "exponent": (
        lambda z: at(0, z) ** 0.3,
        "an exponent of 1 or more",
        lambda z: at(0, z) ** 1,
        lambda z: at(0, z) ** 1.1,
    ),
    "count": (lambda z: z.sum() / (z > 99).sum(), "clamp_min(1)", lambda z: z.sum() / (z > 99).sum().clamp_min(1)),
    "tiny divisor": (lambda z: z / at(1e-30, z), "a / b.clamp_min(1e-6)", lambda z: z / at(1e-30, z).clamp_min(1e-6)),
    "exp": (
        lambda z: (z + 200).exp().sum(1).log(),
        "stay in log space",
        lambda z: (z + 200).logsumexp(1),
        lambda z: F.softplus(z + 200),
        lambda z: (z + 200).log_softmax(1),
        lambda z: (z + 200 - (z + 200).max()).exp().sum(1).log(),
        lambda z: (z + 200).clamp_max(80).exp().sum(1).log(),
    ),
    "softmax": (
        lambda z: z.masked_fill(top(z), -INF).softmax(1),
        "at least one position unmasked",
        lambda z: z.masked_fill(top(z) & ~first(z), -INF).softmax(1),
        lambda z: z.masked_fill(top(z), torch.finfo(z.dtype).min).softmax(1),
        lambda z: F.scaled_dot_product_attention(z, z, z, ~top(z @ z.T)),
    ),
    "attention": (attention, "need_weights=False", lambda z: attention(z, need_weights=False)),
    "empty mean": (
        lambda z: z[z > 99].mean(),
        "x.sum() / max(x.numel(), 1)",
        lambda z: (x := z[z > 99]).sum() / max(x.numel(), 1),
        lambda z: x.mean() if (x := z[z > 99]).numel() else z.new_zeros(()),
    ),
    "empty loss": (
        lambda z: F.cross_entropy(z[:0], labels(z[:0])),
        "reduction='none'",
        lambda z: (x := F.cross_entropy(z[:0], labels(z[:0]), reduction="none")).sum() / max(x.numel(), 1),
    ),
    "no targets": (
        no_targets,
        "reduction='sum'",
        lambda z: no_targets(z, reduction="sum") / (labels(z, -100) != -100).sum().clamp_min(1),
        lambda z: F.cross_entropy(z, labels(z, -100).masked_fill(top(z)[:, 0], 0)),
    ),
    "variance of one": (lambda z: z[:1].var(0), "correction=0", lambda z: z[:1].var(0, correction=0)),
    "deviation of one": (lambda z: z[:1].std(0), "correction=0", lambda z: z[:1].std(0, correction=0)),
    "variance of none": (
        lambda z: z[z > 99].var(),
        "leave the term out",
        lambda z: x.var() if len(x := z[z > 99]) >= 2 else z.new_zeros(()),
    ),
    "deviation of no rows": (
        lambda z: z[:0].std(0, correction=0),
        "leave the term out",
        lambda z: x.std(0) if len(x := z[:0]) >= 2 else z.new_zeros(()),
    ),
    "eigenvectors": (
        lambda z: torch.linalg.eigh(at(0, z[:3]) + eye(z))[1],
        "distinct small numbers",
        lambda z: torch.linalg.eigh(at(0, z[:3]) + eye(z) * eye(z).cumsum(0).sum(0) * 1e-3)[1],
        lambda z: torch.linalg.eigvalsh(at(0, z[:3]) + eye(z)),
    ),
    "singular vectors": (
        lambda z: torch.linalg.svd(at(0, z[:3]) + eye(z))[0],
        "svdvals",
        lambda z: torch.linalg.svd(at(0, z[:3]) + eye(z) + eye(z) * eye(z).cumsum(0).sum(0) * 1e-3)[0],
        lambda z: torch.linalg.svdvals(at(0, z[:3]) + eye(z)),
    ),
    "determinant": (lambda z: singular(z).logdet(), "add a ridge", lambda z: ridged(z).logdet()),
    "inverse": (
        lambda z: torch.linalg.inv_ex(singular(z))[0],
        "pinv",
        lambda z: torch.linalg.inv_ex(ridged(z))[0],
        lambda z: torch.linalg.pinv(singular(z)),
    ),
    "large values": (lambda z: (z * 1e25).square(), "normalise the inputs", lambda z: (z * 1e25 / 1e25).square()),
    "mask by a product": (
        lambda z: (z + first(z) * -INF).softmax(1),
        "write the infinity last",
        lambda z: z.masked_fill(first(z), -INF).softmax(1),
        lambda z: torch.where(first(z), -INF, z).softmax(1),
        lambda z: (z + first(z) * torch.finfo(z.dtype).min).softmax(1),
    ),
    "mask before a temperature": (
        lambda z: (z.masked_fill(first(z), -INF) * z.sigmoid()).softmax(1).square(),
        "write the infinity last",
        lambda z: (z * z.sigmoid()).masked_fill(first(z), -INF).softmax(1).square(),
    ),
    "entropy under a mask": (
        entropy,
        "`masked_fill` it with 0 before the arithmetic",
        lambda z: entropy(z, finite=lambda logp: logp.masked_fill(first(z), 0)),
        lambda z: entropy(z, torch.finfo(z.dtype).min),
    ),
    "masked target": (
        lambda z: F.cross_entropy(z.masked_fill(first(z), -INF), labels(z)),
        "no target or selected entry",
        lambda z: F.cross_entropy(z.masked_fill(first(z), -INF), labels(z, 1)),
    ),
    "mask in a sum": (
        lambda z: z.masked_fill(first(z), -INF).log_softmax(1).sum(1),
        "leave them out of sums",
        lambda z: z.masked_fill(first(z), -INF).log_softmax(1)[:, 1:].sum(1),
    ),
    "custom backward": (
        lambda z: Softplus.apply(z + 200, lambda x: x.exp() / (1 + x.exp())),
        "rewrite this function's `backward`",
        lambda z: Softplus.apply(z + 200, torch.sigmoid),
        lambda z: F.softplus(z + 200),
    ),
    "hypot": (
        lambda z: torch.hypot(at(0, z), at(0, z)),
        "inside the root",
        lambda z: (at(0, z) ** 2 + at(0, z) ** 2 + 1e-12).sqrt(),
    ),
    "from NumPy": (
        lambda z: z * from_numpy(z),
        "torch.where(x.isfinite(), x, 0)",
        lambda z: z * torch.where((x := from_numpy(z)).isfinite(), x, 0),
    ),
    "unfilled": (
        lambda z: half_filled(z, dirty(z)),
        "torch.zeros",
        lambda z: half_filled(z, torch.zeros(z.shape, device=z.device)),
        lambda z: dirty(z).copy_(z),
    ),
    "a pole that rounding reaches": (
        lambda z: torch.special.ndtri((z + 20).sigmoid()),
        "a wider type",
        lambda z: torch.special.ndtri((z.double() + 20).sigmoid()),
    ),
    "an op with no rule": (
        lambda z: torch.special.ndtri(z.detach() * 9) * z,
        "against its domain",
        lambda z: torch.special.ndtri((z.detach() * 9).clamp(1e-6, 1 - 1e-6)) * z,
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_each_alternative_cures(name):
    broken, words, *cures = OTHERS[name]
    help_on(broken, words)
    for cure in cures:
        assert_cures(cure)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_clamp_that_rounds_away(precision):
    help_on(lambda z: (1 - at(1, z).clamp(max=1 - 1e-6)).log(), "convert with `.float()`", precision=precision)
    assert_cures(lambda z: (1 - at(1, z).float().clamp(max=1 - 1e-6)).log(), precision=precision)


def test_clamp_before_an_op_that_is_run_in_fp32():
    help_on(lambda z: at(1, z).clamp(-1 + 1e-6, 1 - 1e-6).float().acos(), "under autocast", precision="bf16-mixed")
    assert_cures(lambda z: at(1, z).float().clamp(-1 + 1e-6, 1 - 1e-6).acos(), precision="bf16-mixed")


def test_range_of_fp16():
    def scores(z, size=900):
        return (z * size) @ (z * size).T

    def widened(z):
        with torch.autocast(DEVICE, enabled=False):
            return scores(z.float())

    help_on(scores, "fp16 ends at 65504", **fp16())
    assert_cures(scores, precision="bf16-mixed")
    assert_cures(widened, **fp16(init_scale=1.0))
    assert_cures(lambda z: scores(z, 1), **fp16())


def test_divergence():
    def build(rate=0.5, warm_up=1):
        def optimizers(model):
            optimizer = torch.optim.SGD(model.parameters(), lr=rate)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / warm_up))
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

        return Model(lambda m, b: m.gain.pow(4).sum(), optimizers, net=None, gain=nn.Parameter(torch.tensor([1.5])))

    advised(fit(build(), batches(12)), "divergence", "lower the learning rate", "warm it up", "clip gradients")
    assert_trains(build(rate=0.05), batches(12))
    assert_trains(build(warm_up=8), batches(12))
    assert_trains(build(), batches(12), gradient_clip_val=1.0)


def test_last_batch_of_one():
    def build():
        return Model(lambda m, b: mse(m, b) + m.net(b[0]).var())

    rows = TensorDataset(torch.randn(17, 4), torch.randn(17, 1))
    advised(fit(build(), list(DataLoader(rows, 8))), "nonfinite_forward", "drop_last=True")
    assert_trains(build(), list(DataLoader(rows, 8, drop_last=True)))


def test_column_that_is_bad_in_every_row_points_to_the_transform():
    def standardized(floor):
        table = [[x.index_fill(1, torch.tensor(2), 5.0), y] for x, y in batches()]
        return [[(x - x.mean(0)) / x.std(0).clamp_min(floor), y] for x, y in table]

    assert "column 2, so look at the transform" in fit(Model(), standardized(0)).only("nonfinite_input").help
    fit(Model(), standardized(1e-6)).assert_silent()


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_option_that_is_set_is_not_advised(action):
    finding = fit(Model(), batches(spoil=3), GradGuard(action, replay=False)).alarms[0]
    assert ('action="skip"' in finding.help) == (action == "raise")
