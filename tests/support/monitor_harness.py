"""A monitor on a simulated secondary instrument, with the true value of every scan."""

from functools import cache

import numpy as np

from calibd.messages.inbound import Command, Lab
from calibd.monitor.scoring import predict_targets
from calibd.monitor.settings import MonitorSettings
from calibd.refit.inline import InlineMonitor
from calibd.sim import faults
from calibd.sim.instrument import make_secondary
from calibd.sim.process import SimulatedProcess
from calibd.status import Status
from tests.support.transfer_fixture import get_transfer_fixture, get_transferred_model

AXIS_SHIFT = faults.shift_axis(0.5)
LAMP_CHANGE = faults.change_lamp(0.02)
# The calibration's standard deviation of moisture.
MOISTURE_SD = 0.5


class MonitorHarness(InlineMonitor):
    """An inline monitor that has scored `initial_scans` fault-free scans and has no events."""

    def __init__(self, models=None, *, initial_scans=150, seed=5, autocorrelation=0.9, **settings):
        super().__init__(models or get_transferred_model(), MonitorSettings(**settings))
        self.process = SimulatedProcess(seed, channels=120, autocorrelation=autocorrelation)
        self.instrument = make_secondary(seed)
        self.lab_sample_count = 0
        if initial_scans:
            self.run_process(initial_scans)
            self.events.clear()

    def run_process(self, count, **fields):
        self.samples = self.process.draw_samples(count)
        self.scans = self.instrument.scan(self.samples.spectra)
        return self.feed_spectra(self.scans, **fields)

    def inject_fault(self, fault, count=300, **fields):
        self.instrument.faults.append(fault)
        return self.run_process(count, **fields)

    def send_command(self, action, **fields):
        return self.handle_input(Command(action=action, **fields))

    def scan_standard(self, row, name=None):
        """Scan the recommended standard `row`, labelled `name` or with its own id."""
        fixture = get_transfer_fixture()
        ids = fixture.get_standards(10).ids
        spectrum = fixture.calibration.values[[fixture.calibration.ids.index(ids[row])]]
        return self.feed_spectra(self.instrument.scan(spectrum), standard=name or ids[row])[0]

    def scan_standards(self, count=10):
        """Scan `count` standards before any refit runs, and then one process sample."""
        self.auto_refit = False
        results = [self.scan_standard(row) for row in range(count)]
        self.auto_refit = True
        self.run_process(1)
        return results

    def draw_lab_sample(self, gap=15, **fields):
        """Scan a labelled sample after `gap` others, and return its id and true moisture."""
        self.run_process(gap, **fields)
        self.lab_sample_count += 1
        self.run_process(1, sample=f"lab{self.lab_sample_count}", **fields)
        return f"lab{self.lab_sample_count}", float(self.samples.values[0, 0])

    def send_lab_value(self, sample, moisture):
        return self.handle_input(Lab(sample=sample, values={"moisture": moisture}))

    def send_lab_values(self, count, bias=0.0, **fields):
        """Send the true values plus `bias` of `count` new samples, and return ids and truths."""
        lab_samples = []
        for _ in range(count):
            name, truth = self.draw_lab_sample(**fields)
            self.send_lab_value(name, truth + bias)
            lab_samples.append((name, truth))
        return lab_samples

    def get_events(self, event_type):
        return [event for event in self.events if event.type == event_type]

    @property
    def event_types(self):
        return [event.type for event in self.events]

    @property
    def summary(self):
        return self.monitor.get_summary()

    def get_active_model(self, product=""):
        return self.archive.get_model(self.summary.products[product].model)

    def get_residuals(self, product=""):
        """Return the active model's moisture residuals on new samples, with the current faults."""
        samples = SimulatedProcess(99, channels=120, autocorrelation=0).draw_samples(200)
        model = self.get_active_model(product)
        scans = model.conform(make_secondary().scan(samples.spectra))
        for fault in self.instrument.faults:
            scans = fault(scans)
        return predict_targets(model, scans)[:, 0] - samples.values[:, 0]

    def get_rmsep(self, product=""):
        return float(np.sqrt(np.mean(self.get_residuals(product) ** 2)))


@cache
def get_fault_free_rmsep():
    return MonitorHarness(initial_scans=0).get_rmsep()


def get_moisture(results):
    return np.array([result.fields["moisture"] for result in results], dtype=float)


def is_mostly_normal(results):
    """Return whether all have a value and over 90% are `normal`; a few are extrapolations."""
    normal = np.mean([result.status is Status.NORMAL for result in results])
    return normal > 0.9 and np.isfinite(get_moisture(results)).all()


def get_statuses(results):
    return {result.status.name.lower() for result in results}
