"""Which spikes of a run are reported."""

from tests.checks.programs import Classifier, Regressor, loader_of, records
from tests.harness import fit


class Steady(Regressor):
    rate = 1e-3
    configure_optimizers = Classifier.configure_optimizers


def test_an_outlier_in_the_first_steps_is_reported_when_it_returns():
    x, label, y = records(16 * 50)
    x[16 * 3 + 1, 2] = -9999
    finding = fit(Steady(), loader_of(x, label, y), max_epochs=3).only("gradient_spike", "warning")
    assert (finding.epoch, finding.batch_idx, finding.samples) == (1, 3, (1,))


def test_a_later_spike_from_another_record_is_reported_too():
    x, label, y = records(16 * 120)
    y[16 * 30 + 1], x[16 * 100 + 5, 2] = -9999, 1e5
    alarms = fit(Steady(), loader_of(x, label, y)).alarms
    assert [(alarm.kind, alarm.batch_idx) for alarm in alarms] == [("gradient_spike", 30), ("gradient_spike", 100)]
