"""Refits: from a monitor's evidence to a validated candidate model, or the reason for rejection.

Each `RefitKind` has one strategy module, whose `propose_model` follows the contract in
`calibd.refit.strategy`, and one line in `_STRATEGIES`. The monitor decides when each is triggered.
"""

from calibd.errors import InputError
from calibd.messages.kinds import RefitKind
from calibd.model.model import Model
from calibd.monitor.refits import RefitOutcome, RefitRequest
from calibd.refit import deploy, fault_correction, jsda, lab, shared_correction, standards
from calibd.refit.strategy import Proposal, RefitStrategy, StandardsRequiredError

_STRATEGIES: dict[RefitKind, RefitStrategy] = {
    RefitKind.FAULT_CORRECTION: fault_correction.propose_model,
    RefitKind.SHARED_CORRECTION: shared_correction.propose_model,
    RefitKind.STANDARDS: standards.propose_model,
    RefitKind.LAB: lab.propose_model,
    RefitKind.JSDA: jsda.propose_model,
    RefitKind.DEPLOY: deploy.propose_model,
}


def run_refit(request: RefitRequest) -> tuple[RefitOutcome, Model | None]:
    """Fit and validate a candidate with the strategy for `request.kind`.

    Returns
    -------
    outcome : RefitOutcome
        The input with which to answer the monitor.
    candidate : Model or None
        None if the refit is rejected. It must be archived before the monitor handles `outcome`.
    """
    try:
        proposal = _STRATEGIES[request.kind](request)
        needs_standards = bool(proposal.approval_reason) and proposal.resolvable_by_standards
    except InputError as error:
        proposal = Proposal(None, str(error))
        needs_standards = isinstance(error, StandardsRequiredError)
    model = proposal.model
    outcome = RefitOutcome(
        refit_id=request.refit_id,
        model=model.id if model else "",
        message=proposal.message,
        completed=True,
        approval_reason=proposal.approval_reason,
        needs_standards=needs_standards,
        provisional=bool(model and model.provenance.provisional),
        standard_count=len(request.standards),
        standards_revision=request.standards_revision,
        lab_keys=proposal.lab_keys,
    )
    return outcome, model
