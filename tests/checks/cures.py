"""What it means for a piece of advice to cure a program."""

from lightning_gradguard import GradGuard
from tests.harness import batches, fit, is_finite, line_of


def advised(outcome, kind, *phrases, at=None):
    """The one alarm, whose help has these phrases. ``at`` is a part of its line."""
    assert [finding.kind for finding in outcome.alarms] == [kind], outcome.describe()
    (finding,) = outcome.alarms
    assert all(phrase in finding.help for phrase in phrases), f"{finding.help}\n{outcome.describe()}"
    assert at is None or (finding.origin and at in line_of(finding.origin)), outcome.describe()
    return finding


def assert_trains(model, data=None, moving=None, guard=None, **options):
    """No alarm, finite weights, and a change in each of ``moving``: by default, all that is trainable."""
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    moving = [name for name, p in model.named_parameters() if p.requires_grad] if moving is None else moving
    outcome = fit(model, batches(4) if data is None else data, guard or GradGuard(), **options)
    outcome.assert_silent()
    assert is_finite(model)
    after = dict(model.named_parameters())
    assert moving and not [name for name in moving if after[name].cpu().to(before[name].dtype).equal(before[name])]
    return outcome
