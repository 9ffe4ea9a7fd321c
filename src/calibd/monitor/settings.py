"""The `[instrument.drift]` table of the configuration."""

from enum import StrEnum, auto
from typing import Annotated

from msgspec import Meta, Struct

_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
_Count = Annotated[int, Meta(ge=0)]


class Policy(StrEnum):
    """Whether a validated candidate is activated, awaits approval, or is never fitted."""

    AUTO = auto()
    APPROVE = auto()
    LOCKED = auto()


class MonitorSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The limits of an instrument's monitoring and of its unattended refits.

    Attributes
    ----------
    warm_up_s
        Results stay `check` for this long after service ends.
    changeover_scans
        After a change of product or a stop, this many scans are not evidence of drift.
    max_refits_per_day
        The limit per product on refits from process scans or lab values. More need approval.
    max_shift, max_correction_sd
        The largest unattended correction since the last standards: of the axis, as a fraction of
        its span, and of a prediction, in standard deviations of the calibration set.
    max_lab_bias_sd
        Replaces `max_correction_sd` for a lab refit while the spectra show no drift.
    lab_window_s, lab_delay_s
        A lab value with a `time` is matched to the scans within the window of `time` minus delay.
    check_hours
        A check is overdue this long after the last standard or lab value; 0 disables it.
    reference_hours
        A THz reference pulse is stale after this long.
    """

    policy: Policy = Policy.AUTO
    warm_up_s: _NonNegative = 300.0
    changeover_scans: _Count = 10
    max_refits_per_day: _Count = 24
    max_shift: _Positive = 0.01
    max_correction_sd: _Positive = 50.0
    max_lab_bias_sd: _Positive = 5.0
    lab_window_s: _Positive = 60.0
    lab_delay_s: Annotated[float, Meta(ge=-1e9, le=1e9)] = 0.0
    check_hours: _NonNegative = 0.0
    reference_hours: _Positive = 12.0
