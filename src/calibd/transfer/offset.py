"""Mean offset correction."""

from calibd.arrays import Floats
from calibd.model.steps import Step, build_offset_step
from calibd.transfer.base import SpectralMap
from calibd.transfer.selection import Loss


class Offset(SpectralMap):
    """Mean offset correction: x + mean(primary − secondary). One standard is sufficient.

    Attributes
    ----------
    steps_ : tuple of Step
        The fitted map. The `offset` of its last step is the (primary channels,) mean difference.
    """

    def _fit(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[Step, ...]:
        return (build_offset_step((primary - secondary).mean(axis=0)),)
