"""Detection of instrument drift from process scans. It does no I/O.

The monitor uses the `DriftDetector` protocol. This module selects the implementation.
"""

from calibd.drift.cusum import CusumDetectorState, CusumDriftDetector
from calibd.drift.detector import DriftDetector
from calibd.drift.projection import DriftProjection
from calibd.model.model import Model

# What a monitor's snapshot stores of a detector.
DetectorState = CusumDetectorState


def create_detector(
    projection: DriftProjection, model: Model, state: DetectorState | None, burn_in: bool
) -> DriftDetector[DetectorState]:
    """Create the drift detector of one product.

    Parameters
    ----------
    projection, model
        The drift projection of the commissioned model, and the active model derived from that.
    state
        The state to resume from, or None to start without in-control statistics.
    burn_in
        Whether a new detector assumes that its first sample is in control.
    """
    state = state or CusumDetectorState.create_initial(projection, model, burn_in)
    return CusumDriftDetector(state, projection, model)
