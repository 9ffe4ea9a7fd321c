"""Refit kinds, the refit queue, and the messages between the monitor and the refit worker."""

from collections.abc import Container

from msgspec import Struct, field, structs

from calibd.arrays import Floats
from calibd.messages.inbound import Scan
from calibd.messages.kinds import RefitKind
from calibd.model.model import Model
from calibd.monitor.settings import MonitorSettings

# An unattended job that has crashed the worker more often than this is not retried.
_MAX_RETRIES = 2


class RefitTraits(Struct, frozen=True):
    """How the life cycle treats one `RefitKind`. `calibd.refit` has its fit and acceptance test.

    Attributes
    ----------
    evidence
        Describes the evidence, for the `refit_started` event.
    new_base
        The model is a new commissioning, from which later corrections are measured.
    rate_limited
        An unattended activation counts towards `max_refits_per_day`.
    burn_in
        A detector that the activation resets assumes that its first sample is in control.
    skips_standards
        The epoch's standards are not compared with the new model, since it was validated on them
        without their outliers, or was configured after them.
    confirms_change
        An active model of this kind proves that the instrument changed in its epoch.
    """

    evidence: str
    new_base: bool = False
    rate_limited: bool = False
    burn_in: bool = False
    skips_standards: bool = False
    confirms_change: bool = False


# The key None stands for a model from the configuration.
REFIT_TRAITS = {
    RefitKind.FAULT_CORRECTION: RefitTraits(
        "the spectral change in recent scans", rate_limited=True, confirms_change=True
    ),
    RefitKind.SHARED_CORRECTION: RefitTraits("another product's correction", rate_limited=True),
    RefitKind.STANDARDS: RefitTraits(
        "standards", new_base=True, burn_in=True, skips_standards=True, confirms_change=True
    ),
    RefitKind.LAB: RefitTraits("lab values", rate_limited=True, burn_in=True),
    RefitKind.JSDA: RefitTraits(
        "recent scans, assuming an unchanged product", new_base=True, burn_in=True
    ),
    RefitKind.DEPLOY: RefitTraits("a deployed model", new_base=True, skips_standards=True),
    None: RefitTraits("the configuration", new_base=True, skips_standards=True),
}
# The kinds that a new epoch or a new active model invalidates. A deployed model stays valid.
EVIDENCE_KINDS = REFIT_TRAITS.keys() - {RefitKind.DEPLOY}


class LabEvidence(Struct, frozen=True, eq=False):
    """Samples with lab values, oldest first.

    Attributes
    ----------
    keys
        The key of each lab value.
    spectra : (samples, used channels)
        The mean of each sample's scans, before any correction.
    values : (samples, targets)
        NaN where missing.
    weights : (samples,)
        The effective sample weight, which is below 1 for a near-replicate of the previous sample.
    reopened
        Whether a lab value that the active model was fitted to has since been corrected.
    """

    keys: tuple[str, ...]
    spectra: Floats
    values: Floats
    weights: Floats
    reopened: bool = False


class RefitRequest(Struct, frozen=True, eq=False, kw_only=True):
    """The complete input of a refit, since the worker has no access to the archive.

    Attributes
    ----------
    active, base
        The active model, and the commissioned model from which corrections are measured.
    other_model
        For `DEPLOY`, the new model. For `SHARED_CORRECTION`, the other product's corrected model.
        For `STANDARDS`, the model to outperform, which was fitted to none of these standards.
    scans, standards
        The epoch's recent process scans, and one scan of each of its standards.
    standards_revision
        The count of scans of standards, which the outcome echoes.
    check_standard_references
        The first corrected spectrum of each check standard, by id.
    in_control_spectrum : (used channels,) or None
        The mean corrected spectrum of the in-control process.
    masks_fault
        Whether a lab refit compensates for a fault that `in_control_spectrum` contains, so that a
        correction must leave that fault in place.
    change_confirmed
        Whether process scans, or an earlier refit in this epoch, show an instrument change.
    as_commissioned
        Whether the standards in `base` still describe the instrument.
    """

    refit_id: int
    kind: RefitKind
    instrument: str
    settings: MonitorSettings
    active: Model
    base: Model
    other_model: Model | None = None
    scans: list[Scan] = []
    standards: list[Scan] = []
    standards_revision: int = 0
    check_standard_references: dict[str, Floats] = {}
    labs: LabEvidence | None = None
    in_control_spectrum: Floats | None = None
    masks_fault: bool = False
    change_confirmed: bool = False
    as_commissioned: bool = True


class RefitOutcome(Struct, frozen=True, kw_only=True, tag="refit"):
    """The worker's response to a `RefitRequest`. It is stored in the journal as JSON.

    Attributes
    ----------
    model
        The id of the candidate, which must be in the archive; "" if `message` gives a rejection.
    completed
        False if the worker crashed or timed out. Only `refit_id` and `message` are then set.
    approval_reason
        Why the candidate needs approval under any policy, or "".
    needs_standards
        Whether only standards can resolve the drift.
    standard_count, standards_revision
        Of the request.
    lab_keys
        The lab values that the candidate was fitted to.
    """

    refit_id: int = field(name="number")
    model: str = ""
    message: str
    completed: bool = field(default=False, name="judged")
    approval_reason: str = field(default="", name="doubt")
    needs_standards: bool = False
    provisional: bool = False
    standard_count: int = field(default=0, name="offered")
    standards_revision: int = field(default=0, name="revision")
    lab_keys: tuple[str, ...] = field(default=(), name="used")


class RefitJob(Struct, forbid_unknown_fields=True):
    """A requested refit.

    Attributes
    ----------
    refit_id
        0 until the job is started.
    commanded, actor, reason
        Whether a command requested it, and that command's audit fields.
    model
        The id of `RefitRequest.other_model`, for `DEPLOY` and `SHARED_CORRECTION`.
    """

    product: str
    kind: RefitKind
    model: str = ""
    refit_id: int = 0
    commanded: bool = False
    actor: str = ""
    reason: str = ""
    crashes: int = 0


class RefitQueue(Struct, forbid_unknown_fields=True):
    """The requested refits of all products. The worker runs the first of `jobs`."""

    jobs: list[RefitJob] = []
    last_id: int = 0

    @property
    def pending_id(self) -> int | None:
        """The id of the job that awaits its outcome."""
        return self.jobs[0].refit_id if self.jobs else None

    def has_job(self, product: str, kinds: Container[RefitKind | None]) -> bool:
        """Return whether a refit of one of `kinds` is running or queued for `product`."""
        return any(job.product == product and job.kind in kinds for job in self.jobs)

    def add_job(self, job: RefitJob) -> None:
        """Queue `job` unless it is a duplicate. A commanded job preempts the running one."""
        if job.commanded:
            for preempted in self.jobs:
                preempted.refit_id = 0
            self.jobs.insert(0, job)
        elif not self.has_job(job.product, [job.kind]):
            self.jobs.append(job)

    def start_next(self) -> RefitJob | None:
        """Assign an id to the first job and return it, unless it has been started."""
        if not self.jobs or (job := self.jobs[0]).refit_id:
            return None
        job.refit_id = self.last_id = self.last_id + 1
        return job

    def finish_job(self) -> RefitJob:
        """Remove and return the running job."""
        return self.jobs.pop(0)

    def restart_job(self, job: RefitJob) -> None:
        """Put a finished job back at the head of the queue."""
        self.jobs.insert(0, structs.replace(job, refit_id=0))

    def retry_job(self, job: RefitJob) -> None:
        """Put a crashed job at the tail of the queue, if it is unattended and has retries left."""
        if not job.commanded and job.crashes < _MAX_RETRIES:
            self.jobs.append(structs.replace(job, refit_id=0, crashes=job.crashes + 1))

    def remove_jobs(self, product: str, kinds: Container[RefitKind | None]) -> list[RefitJob]:
        """Remove and return the jobs of `product` that have one of `kinds`."""
        removed = [job for job in self.jobs if job.product == product and job.kind in kinds]
        self.jobs = [job for job in self.jobs if job not in removed]
        return removed
