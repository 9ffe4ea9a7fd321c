"""A THz instrument's reference pulses, and the drift between consecutive ones."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct, structs

from calibd.errors import InputError
from calibd.messages.inbound import Scan
from calibd.monitor.archive import Archive
from calibd.spectra.optics.phase_unwrap import USABLE_SNR
from calibd.spectra.optics.recipes import NO_REFERENCE_ERROR, compute_pulse_spectra
from calibd.spectra.optics.transmission import compute_transmission
from calibd.spectra.pulse import PS_PER_UNIT, Measurement, Pulse, PulseRecipe

# Limits between consecutive references. For a 0.5 mm sample they shift α by 2 cm⁻¹ and n by 0.03.
_AMPLITUDE_LIMIT, _DELAY_LIMIT_PS = 0.05, 0.05
# The fraction of the first reference's amplitude whose loss calls for service of emitter or optics.
_LOSS_LIMIT = 0.5
# A larger amplitude ratio between two references is more likely an obstructed beam than drift.
_MAX_AMPLITUDE_RATIO = 3.0
# References in quick succession show a step, not a drift rate, so each is valid at least this long.
_MIN_VALIDITY_S = 600.0
# Lab values may arrive days late, and then need the reference of their scan.
_MAX_REFERENCE_HISTORY = 1000
# The range of a spectrum's axis span in THz. A pulse spans more in ps, and almost 0 in seconds.
_MIN_SPECTRUM_SPAN, _MAX_SPECTRUM_SPAN = 1e-6, 25.0


class StoredReference(Struct, frozen=True, forbid_unknown_fields=True):
    """A reference pulse, with its arrays as little-endian float64 bytes."""

    seq: int
    time: float
    time_ps: bytes
    signal: bytes

    def to_pulse(self) -> Pulse:
        """Decode the arrays."""
        return Pulse(np.frombuffer(self.time_ps, "<f8"), np.frombuffer(self.signal, "<f8"))


class _ReferenceChange(Struct, frozen=True):
    """The amplitude ratio of two references, the RMS of its logarithm, and their delay."""

    gain: float
    rms_log_ratio: float
    delay_ps: float


class ReferenceTracker(Struct, dict=True, forbid_unknown_fields=True):
    """Divides raw pulses by their reference. A new reference is a THz instrument's correction.

    Attributes
    ----------
    current
        The active reference.
    unconfirmed
        A valid pulse that differs too much from `current` to replace it, until it is repeated.
    seqs
        The scans of the references that have been active.
    gain
        The amplitude of `current` relative to the first reference.
    drift
        Statistics by name, as ratios to their limits.
    validity_s
        The time in which the last observed drift rate exceeds its limit again; None without drift.
    stale_reason
        The latest result of `check_staleness`.
    """

    current: StoredReference | None = None
    unconfirmed: StoredReference | None = None
    seqs: list[int] = []
    gain: float = 1.0
    drift: dict[str, float] = {}
    validity_s: float | None = None
    stale_reason: str = ""

    @cached_property
    def _pulses(self) -> dict[int, Pulse]:
        """Decoded references by seq. Scans that share one object are processed as a batch."""
        return {self.current.seq: self.current.to_pulse()} if self.current else {}

    def add_reference(self, scan: Scan, recipe: PulseRecipe) -> list[str]:
        """Activate a reference pulse, and return a message for each drift limit it exceeds.

        Raises
        ------
        InputError
            If the pulse is unusable, or differs so much that it must be repeated.
        """
        previous = self.current
        previous_pulse = self._pulses[previous.seq] if previous else None
        pulse = build_pulse(scan, recipe, previous_pulse)
        _compare_references(pulse, pulse, recipe)
        change = _compare_references(pulse, previous_pulse, recipe) if previous_pulse else None
        arrays = (array.astype("<f8").tobytes() for array in (pulse.time_ps, pulse.signal))
        stored = StoredReference(scan.seq, scan.time, *arrays)
        if change and abs(np.log(change.gain)) > np.log(_MAX_AMPLITUDE_RATIO):
            first, self.unconfirmed = self.unconfirmed, stored
            repeat = first and _compare_references(stored.to_pulse(), first.to_pulse(), recipe)
            if not repeat or repeat.rms_log_ratio > _AMPLITUDE_LIMIT:
                raise InputError(
                    f"the reference has {change.gain:.2g} times the amplitude of the last; if the "
                    "beam is clear, measure it again to confirm"
                )

        self._cache_pulse(scan.seq, pulse)
        self.current, self.unconfirmed, self.stale_reason = stored, None, ""
        self.seqs = [*self.seqs[1 - _MAX_REFERENCE_HISTORY :], scan.seq]
        if not (change and previous):
            return []
        return self._update_drift(change, scan.time - previous.time, recipe.has_phase)

    def convert_pulses(
        self, scans: Sequence[Scan], recipe: PulseRecipe, archive: Archive
    ) -> list[Scan]:
        """Replace each raw pulse by its spectrum, or set its `error`.

        A pulse is divided by the reference that was active when it arrived.
        """
        converted, rows, measurements = list(scans), [], []
        indices = np.searchsorted(self.seqs, [scan.seq for scan in scans]).tolist()
        for row, (scan, index) in enumerate(zip(scans, indices, strict=True)):
            if scan.error or scan.reference or not is_raw_pulse(scan, recipe):
                continue
            try:
                if not index:
                    raise InputError(NO_REFERENCE_ERROR)
                reference = self._load_pulse(self.seqs[index - 1], recipe, archive)
                sample = build_pulse(scan, recipe, reference)
            except InputError as error:
                converted[row] = structs.replace(scan, error=str(error))
            else:
                rows.append(row)
                measurements.append(Measurement(sample, reference, scan.thickness_mm))
        spectra, errors = compute_pulse_spectra(recipe, measurements)
        for row, values, message in zip(rows, spectra, errors, strict=True):
            converted[row] = structs.replace(
                scans[row], values=values, axis=None, axis_unit="", unit="", error=message
            )
        return converted

    def check_staleness(self, scan: Scan, recipe: PulseRecipe, max_age_h: float) -> str:
        """Return why an unconverted `scan` needs a new reference, or ""."""
        reason = ""
        if self.current and is_raw_pulse(scan, recipe):
            age_s = scan.time - self.current.time
            if self.unconfirmed:
                reason = "the last reference was refused; clear the beam and measure another"
            elif age_s > max_age_h * 3600:
                reason = f"the reference is more than {max_age_h:g} h old; measure a new one"
            elif self.validity_s is not None and age_s > self.validity_s:
                reason = (
                    "at the drift between the last two, a reference lasts "
                    f"{self.validity_s / 60:.0f} min; measure a new one"
                )
        self.stale_reason = reason
        return reason

    def _update_drift(self, change: _ReferenceChange, age_s: float, has_phase: bool) -> list[str]:
        """Record the `change` from a reference `age_s` old; return a message per exceeded limit."""
        amplitude_ratio = change.rms_log_ratio / _AMPLITUDE_LIMIT
        delay_ratio = abs(change.delay_ps) / _DELAY_LIMIT_PS
        # A sample's pulse does not reveal drift, so the last observed rate is extrapolated.
        ratio = max(amplitude_ratio, delay_ratio if has_phase else 0.0)
        self.validity_s = max(age_s / ratio, _MIN_VALIDITY_S) if ratio > 1 else None
        previous_gain, self.gain = self.gain, self.gain * change.gain
        self.drift = {
            "reference_amplitude": amplitude_ratio,
            "reference_delay": delay_ratio,
            "reference_loss": max(1 - self.gain, 0) / _LOSS_LIMIT,
        }
        messages = []
        if amplitude_ratio > 1 or delay_ratio > 1:
            messages.append(
                f"since the last reference the spectrum has changed by {change.rms_log_ratio:.1%} "
                f"and the delay by {change.delay_ps:+.3f} ps. The new one corrects that; the "
                "latest results before it were less accurate, so measure references more often"
            )
        if self.gain < 1 - _LOSS_LIMIT <= previous_gain:
            messages.append(
                f"the pulse has fallen to {self.gain:.0%} of the first reference's amplitude; "
                "check the emitter, the detector and the alignment"
            )
        return messages

    def _load_pulse(self, seq: int, recipe: PulseRecipe, archive: Archive) -> Pulse:
        if seq not in self._pulses:
            stored = archive.get_scans([seq])
            if not stored or self.current is None:
                raise InputError("the pulse's reference is no longer stored")
            self._cache_pulse(seq, build_pulse(stored[0], recipe, self._pulses[self.current.seq]))
        return self._pulses[seq]

    def _cache_pulse(self, seq: int, pulse: Pulse) -> None:
        self._pulses[seq] = pulse
        for expired in [cached for cached in self._pulses if self.seqs and cached < self.seqs[0]]:
            del self._pulses[expired]


def is_raw_pulse(scan: Scan, recipe: PulseRecipe) -> bool:
    """Return whether `scan` is a time-domain pulse and not a spectrum."""
    if scan.axis_unit:
        return scan.axis_unit in PS_PER_UNIT
    if scan.axis is None or scan.axis.size < 2:
        return scan.values.size != recipe.frequency_thz.size * (1 + recipe.has_phase)
    span = abs(float(scan.axis[-1]) - float(scan.axis[0]))
    return not _MIN_SPECTRUM_SPAN < span < _MAX_SPECTRUM_SPAN


def build_pulse(scan: Scan, recipe: PulseRecipe, reference: Pulse | None) -> Pulse:
    """Build a pulse on the time axis of `scan`, or else of `reference`, or else of `recipe`.

    Raises
    ------
    InputError
        If the scan's axis is not a time axis, or if it has none and its length fits neither.
    """
    if scan.axis is not None:
        if scan.axis_unit not in ("", *PS_PER_UNIT):
            raise InputError(f"a pulse's axis is in ps, not in {scan.axis_unit}")
        return Pulse.from_values(scan.axis, scan.values, scan.axis_unit)
    time_axes = [recipe.time_ps] if reference is None else [reference.time_ps, recipe.time_ps]
    for time_ps in time_axes:
        if time_ps.size == scan.values.size:
            return Pulse(time_ps, scan.values)
    raise InputError(
        f"{scan.values.size} values, but a pulse has {time_axes[0].size} points and a spectrum "
        f"{len(recipe.axis)} channels; send its axis too"
    )


def _compare_references(new: Pulse, old: Pulse, recipe: PulseRecipe) -> _ReferenceChange:
    """Measure `new` against `old`, and raise InputError if it is unusable as a reference."""
    ratio = compute_transmission(new.time_ps, new.signal[None], old, recipe.frequency_thz)
    if ratio.errors[0]:
        raise InputError(ratio.errors[0])
    if new is old and np.median(ratio.snr) < USABLE_SNR:
        raise InputError("the reference pulse is lost in the noise over most of the model's band")
    weights, log_ratio = ratio.reference_amplitude[0] ** 2, ratio.log_amplitude[0]
    columns = log_ratio, log_ratio**2, ratio.delay_ps[0]
    log_gain, mean_square, delay_ps = (np.average(column, weights=weights) for column in columns)
    return _ReferenceChange(float(np.exp(log_gain)), float(np.sqrt(mean_square)), float(delay_ps))
