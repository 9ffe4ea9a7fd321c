"""The strategy that applies one product's fault correction to another on the same instrument."""

from msgspec import structs

from calibd.errors import InputError
from calibd.monitor.refits import RefitRequest
from calibd.refit.strategy import Proposal, record_refit


def propose_model(request: RefitRequest) -> Proposal:
    """Copy the correction of `request.other_model`, if both models have the same input."""
    source, active = request.other_model, request.active
    assert source
    has_same_axis = source.used_axis.is_close(active.used_axis)
    if not has_same_axis or source.primary.unit != active.primary.unit:
        raise InputError("the products use different channels, so this one needs its own scans")
    if request.masks_fault or request.base.correction:
        raise InputError("this product already has a different correction, and needs its own scans")
    note = f"as model {source.id} of another product: {source.provenance.notes[0]}"
    model = structs.replace(active, correction=source.correction)
    provisional = source.provenance.provisional
    return Proposal(record_refit(request, model, "explained", note, provisional=provisional), note)
