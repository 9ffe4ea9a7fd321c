"""The JSDA strategy. It assumes that the product is unchanged, so it runs only on command."""

import numpy as np
from msgspec import structs

from calibd.errors import InputError
from calibd.monitor.refits import RefitRequest
from calibd.refit.standards import pair_standards
from calibd.refit.strategy import Proposal, select_recent_spectra
from calibd.workflows.transfer.adapt import adapt_model
from calibd.workflows.transfer.inputs import build_transfer_inputs

# The minimum standard deviation of the scans, relative to the calibration set's. Below it, a
# single sample would be aligned with the mean of all.
_MIN_SD_RATIO = 0.2


def propose_model(request: RefitRequest) -> Proposal:
    """Align the distribution of the recent scans with that of the calibration set."""
    base, spectra = request.base, select_recent_spectra(request, request.base)
    if base.expected_spectra is not None:
        ratio = np.sqrt(spectra.var(axis=0).sum() / base.expected_spectra.var(axis=0).sum())
        if ratio < _MIN_SD_RATIO:
            raise InputError(f"the scans vary only {ratio:.0%} as much as the calibration set")
    inputs = build_transfer_inputs(base, pair_standards(base, [], spectra), spectra)
    model = adapt_model(base, inputs, "jsda", instrument=request.instrument, origin="refit")
    provenance = structs.replace(model.provenance, parent=request.active.id, provisional=True)
    message = f"aligns {len(spectra)} scans with the calibration set, assuming an unchanged product"
    return Proposal(structs.replace(model, provenance=provenance), message)
