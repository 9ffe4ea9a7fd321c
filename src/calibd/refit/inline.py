"""A monitor that runs its refits synchronously, for replays, simulations and tests."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from calibd.arrays import Floats
from calibd.messages.inbound import Scan
from calibd.messages.outbound import Event, Reply, Result
from calibd.model.model import Model
from calibd.monitor.archive import MemoryArchive
from calibd.monitor.monitor import Configured, Input, Monitor
from calibd.monitor.settings import MonitorSettings
from calibd.refit import run_refit


class InlineMonitor:
    """Drives a `Monitor` in the calling thread, with an in-memory archive.

    A refit runs after the batch that requested it, so small batches are closest to a live run.

    Parameters
    ----------
    models : Model or mapping of str to Model
        The commissioned model, or one for each product.
    settings : MonitorSettings, optional
    name : str
        The instrument's name.
    now : float
        The start time, in seconds since the Unix epoch.
    archive : MemoryArchive, optional

    Attributes
    ----------
    events : list of Event
        Every event so far.
    seq : int
        The sequence number of the last scan.
    auto_refit : bool
        If false, requested refits stay pending until `run_pending_refits` is called.
    """

    def __init__(
        self,
        models: Model | Mapping[str, Model],
        settings: MonitorSettings | None = None,
        *,
        name: str = "line1",
        now: float = 0.0,
        archive: MemoryArchive | None = None,
    ) -> None:
        products = {"": models} if isinstance(models, Model) else models
        self.name, self.now, self.seq = name, now, 0
        self.auto_refit = True
        self.events: list[Event] = []
        self.archive = archive or MemoryArchive()
        self.archive.models |= {model.id: model for model in products.values()}
        self.monitor = Monitor(name, self.archive)
        model_ids = {product: model.id for product, model in products.items()}
        self.handle_input(Configured(model_ids, settings or MonitorSettings()))

    def score_scans(self, scans: Sequence[Scan]) -> list[Result]:
        """Score a batch, and archive each scan under the product that scored it."""
        results = self.monitor.score_scans(scans)
        pairs = zip(scans, results, strict=True)
        self.archive.add(structs.replace(scan, product=result.product) for scan, result in pairs)
        if scans:
            self.seq, self.now = scans[-1].seq, scans[-1].received
        self._finish_input()
        return results

    def feed_spectra(
        self, spectra: Floats, *, batch: int = 10, period_s: float = 1.0, **fields: Any
    ) -> list[Result]:
        """Score (scans, channels) spectra as the next scans, each with these `Scan` fields."""
        results = []
        for start in range(0, len(spectra), batch):
            scans = []
            for step, values in enumerate(spectra[start : start + batch], 1):
                seq, time = self.seq + step, self.now + step * period_s
                scans.append(Scan(seq=seq, received=time, time=time, values=values, **fields))
            results += self.score_scans(scans)
        return results

    def handle_input(self, entry: Input, now: float | None = None) -> Reply:
        """Handle any input other than a scan; by default at the time of the last input."""
        self.now = self.now if now is None else now
        reply = self.monitor.handle_input(entry, self.now)
        self._finish_input()
        return reply

    def run_pending_refits(self) -> None:
        """Run refits until none is pending."""
        while self.monitor.pending_refit_id is not None:
            outcome, candidate = run_refit(self.monitor.build_refit_request())
            if candidate:
                self.archive.models[candidate.id] = candidate
            self.monitor.handle_input(outcome, self.now)
        self.events += self.monitor.take_events()

    def _finish_input(self) -> None:
        self.events += self.monitor.take_events()
        if self.auto_refit:
            self.run_pending_refits()
