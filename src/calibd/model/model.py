"""`Model`: a calibration that is ready to score one instrument's scans."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, field, structs
from numpy.typing import ArrayLike

from calibd.arrays import Floats
from calibd.errors import InputError, prefix_errors
from calibd.model import file
from calibd.model.domain import Domain, Interval
from calibd.model.inputs import extract_channels, to_axis, to_matrix
from calibd.model.packing import compute_digest, pack_record, unpack_record
from calibd.model.prediction import Prediction
from calibd.model.predictor import AnyPredictor
from calibd.model.records import Primary, Provenance, Standards
from calibd.model.scorer import Scorer
from calibd.model.shapes import MAX_TARGETS, check_array, check_axis, check_condition, check_steps
from calibd.model.steps import Step, apply_steps
from calibd.spectra.axis import Axis
from calibd.spectra.pulse import PulseRecipe
from calibd.spectra.resample import build_resampler
from calibd.spectra.table import Spectra
from calibd.spectra.units import convert_signal, parse_signal_unit

# An instrument sends one axis or a few; a publisher whose axis jitters must not fill the memory.
_AXIS_CACHE_SIZE = 8
# A smaller interpolation weight is rounding error from the conversion of the axis unit.
_MIN_INTERPOLATION_WEIGHT = 1e-9
_TEST_SPECTRA_COUNT = 3


class Model(Struct, frozen=True, eq=False, kw_only=True, dict=True):
    """A calibration for one instrument, as stored in a `.calib` file.

    A scan is cropped to `window`, passes through `correction`, and then goes to both `predictor`
    and `domain`.

    Attributes
    ----------
    targets : tuple of str
        The names under which predictions are published.
    axis : Axis
    unit : str
        The axis and the signal unit of a scan that does not state its own.
    window : (start, stop)
        The channels of `axis` that are used.
    correction : tuple of Step
        The drift correction, which maps a scan to the instrument's state at commissioning.
    predictor : Predictor
        Transfer, preprocessing and prediction.
    domain : Domain or None
    interval : Interval or None
        Both are None in a model that was imported without a calibration set.
    calibration_range : ndarray of shape (targets, 2) or None
        The low and high beyond which a value is an extrapolation.
    max_saturated_channels : int
        A scan with more channels than this at its maximum is saturated.
    expected_spectra : ndarray of shape (samples, used channels) or None
        The calibration set as this instrument would measure it, after `correction`.
    primary : Primary
    standards : Standards or None
    provenance : Provenance
    instrument : str
        The only instrument that may run the model, or "" for any.
    pulse : PulseRecipe or None
        How raw THz pulses are converted to the model's spectra.
    """

    targets: tuple[str, ...]
    axis: Axis
    unit: str
    window: tuple[int, int]
    correction: tuple[Step, ...] = ()
    predictor: AnyPredictor = field(name="head")
    domain: Domain | None = None
    interval: Interval | None = None
    calibration_range: Floats | None = field(default=None, name="calibrated")
    max_saturated_channels: int = field(default=8, name="plateau")
    expected_spectra: Floats | None = field(default=None, name="expected")
    primary: Primary
    standards: Standards | None = None
    provenance: Provenance
    instrument: str = ""
    pulse: PulseRecipe | None = None

    @cached_property
    def id(self) -> str:
        """The hash of the model's content."""
        return compute_digest(pack_record(self))

    @cached_property
    def used_axis(self) -> Axis:
        """The channels inside `window`."""
        return self.axis.slice_channels(*self.window)

    @cached_property
    def scorer(self) -> Scorer:
        """The compiled scorer, for spectra that `conform` has prepared."""
        return Scorer(
            self.targets,
            len(self.used_axis),
            self.correction,
            self.predictor,
            self.domain,
            self.interval,
            self.calibration_range,
            self.max_saturated_channels,
        )

    @cached_property
    def result_fields(self) -> tuple[str, ...]:
        """The names of the fields that the model contributes to a result, in published order."""
        return tuple(self.scorer(np.full((1, len(self.used_axis)), np.nan)).to_columns())

    @cached_property
    def _get_axis_map(self) -> Callable[[bytes, str], Callable[[Floats], Floats]]:
        """A cached function from an axis's values and unit to its map onto `used_axis`."""
        axis, used_axis, window = self.axis, self.used_axis, slice(*self.window)

        @lru_cache(_AXIS_CACHE_SIZE)
        def build_map(positions: bytes, unit: str) -> Callable[[Floats], Floats]:
            source = Axis(np.frombuffer(positions), unit)
            if axis.is_close(source):
                return lambda values: values[:, window]
            interpolation = build_resampler(source, used_axis)
            weights = interpolation.weights
            if (np.sort(np.abs(weights), axis=1)[:, :-1] > _MIN_INTERPOLATION_WEIGHT).any():
                return interpolation
            # The model's channels are a subset. Select them, since the others may hold NaN.
            indices = interpolation.taps[np.arange(len(used_axis)), weights.argmax(axis=1)]
            return lambda values: values.take(indices, axis=1)

        return build_map

    def __repr__(self) -> str:
        return f"<Model {self.id}: {', '.join(self.targets)} from {self.axis}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process receives the content only, and compiles its own scorer.
        return unpack_record, (pack_record(self), Model)

    def conform(self, values: Floats, axis: Axis | None = None, unit: str = "") -> Floats:
        """Convert (scans, channels) `values` to `used_axis` and the primary's signal unit.

        `axis` and `unit` describe `values`, and default to the model's own.
        """
        source = self.axis if axis is None else axis
        if values.shape[1] != source.values.size:
            subject = "the model needs" if axis is None else "the axis has"
            raise InputError(f"{values.shape[1]} values, but {subject} {source}")
        values = convert_signal(values, unit or self.unit, self.primary.unit)
        if axis is None:
            return values[:, self.window[0] : self.window[1]]
        return self._get_axis_map(axis.values.astype(np.float64).tobytes(), axis.unit)(values)

    def predict(
        self,
        spectra: Spectra | ArrayLike | str | PathLike[str],
        *,
        axis: Axis | ArrayLike | None = None,
        axis_unit: str = "",
        unit: str = "",
    ) -> Prediction:
        """Score spectra. An unusable one gets the status `failure`, and does not affect the rest.

        Parameters
        ----------
        spectra : array-like, Spectra, DataFrame or path
            One (channels,) spectrum, a (scans, channels) array, a table, a pandas DataFrame whose
            numeric column labels are the axis, or the path of a file of spectra.
        axis : Axis or array-like of shape (channels,), optional
        axis_unit, unit : str, optional
            The channel positions, their unit and the signal unit, if `spectra` does not state them
            and they differ from the model's.

        Returns
        -------
        Prediction

        Raises
        ------
        InputError
            If the spectra cannot be read, or their axis does not cover the model's.
        """
        if not isinstance(spectra, np.ndarray):
            if isinstance(spectra, str | PathLike):
                # Deferred, so that the daemon does not load the file readers.
                from calibd.io.readers import read_spectra

                spectra = read_spectra(Path(spectra))
            if isinstance(spectra, Spectra):
                return self._predict_table(spectra, axis_unit, unit)
            spectra, labels = extract_channels(spectra)
            axis = labels if axis is None else axis
        if axis is not None:
            axis = to_axis(axis, axis_unit)
        return self.scorer(self.conform(to_matrix(spectra), axis, unit and parse_signal_unit(unit)))

    def _predict_table(self, spectra: Spectra, axis_unit: str, unit: str) -> Prediction:
        if self.pulse and spectra.pulses:
            from calibd.spectra.optics.recipes import compute_pulse_spectra

            values, errors = compute_pulse_spectra(self.pulse, spectra.pulses)
            prediction = self.scorer(self.conform(values, self.pulse.axis))
            pairs = zip(errors, prediction.reason, strict=True)
            return structs.replace(prediction, reason=[error or reason for error, reason in pairs])
        axis = spectra.axis
        if self.pulse and axis.unit == "ps":
            raise InputError(
                f"{spectra.source}: this is a pulse without its reference; name both in an index "
                "with the columns file, reference and thickness_mm"
            )
        if axis_unit and not axis.unit:
            axis = Axis.from_values(axis.values, axis_unit)
        with prefix_errors(spectra.source):
            values = to_matrix(spectra.values)
            values = self.conform(values, axis, spectra.unit or parse_signal_unit(unit))
        return self.scorer(values)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model file to `path`, atomically."""
        file.save(self, path)

    def select_test_spectra(self) -> Floats:
        """Return three of `expected_spectra` or, if there are none, three smooth curves."""
        spectra = self.expected_spectra
        if spectra is not None and len(spectra):
            return spectra[np.linspace(0, len(spectra) - 1, _TEST_SPECTRA_COUNT, dtype=np.intp)]
        phases = 5 * np.linspace(0, 1, len(self.used_axis))
        return 1 + np.sin(np.outer(np.arange(1, _TEST_SPECTRA_COUNT + 1), phases)) / 2

    @np.errstate(all="ignore")
    def compute_test_outputs(self, spectra: Floats) -> Floats:
        """Return the (scans, n) numbers of the file's self-test, starting with T² and Q.

        Statuses are excluded, so that a later version may change them and still open the file.
        """
        _, *columns = self.scorer.compute_statistics(spectra)
        probe = self.predictor.compute_probe(apply_steps(self.correction, spectra))
        return np.column_stack([*columns, probe])

    def check_shapes(self) -> None:
        """Raise ValueError, naming the part, unless all arrays have consistent shapes."""
        primary, (start, stop), target_count = self.primary, self.window, len(self.targets)
        check_condition(0 < target_count == len(set(self.targets)), "missing or repeated targets")
        check_condition(target_count <= MAX_TARGETS, "too many targets")
        in_axis = 0 <= start < stop <= check_axis(self.axis)
        check_condition(in_axis, "the window lies outside the axis")
        channel_count, primary_count = stop - start, check_axis(primary.axis)
        numeric_count = target_count if self.predictor.predicts_numbers else 0

        keeps_axis = check_steps(self.correction, channel_count) == channel_count
        check_condition(keeps_axis, "the correction changes the axis")
        check_steps(primary.preprocessing, primary_count)
        self.predictor.check_shapes(channel_count, target_count)
        primary.predictor.check_shapes(primary_count, target_count)
        check_array("expected spectra", self.expected_spectra, None, channel_count)
        check_array("calibration range", self.calibration_range, target_count, 2)
        check_array("primary's error", primary.error, target_count)
        check_condition(len(primary.components) in (0, target_count), "wrong component count")
        if self.domain:
            self.domain.check_shapes(channel_count)
        for interval in filter(None, (self.interval, primary.interval)):
            for array in structs.astuple(interval):
                check_array("interval", array, numeric_count)
                check_condition((array >= 0).all(), "the interval is negative")
        if samples := primary.calibration:
            check_array("calibration spectra", samples.spectra, len(samples.ids), primary_count)
            check_array("lab values", samples.values, len(samples.ids), numeric_count, finite=False)
        if standards := self.standards:
            standard_count = len(standards.ids)
            check_array("primary standards", standards.primary, standard_count, primary_count)
            check_array("secondary standards", standards.secondary, standard_count, channel_count)
            check_array("standards' values", standards.values, standard_count, None, finite=False)


def decode_model(data: bytes, source: str = "model") -> Model:
    """Decode and verify the bytes of a model file; an InputError names it as `source`."""
    return file.decode_file(data, Model, source)


def load(path: str | PathLike[str]) -> Model:
    """Read and verify a model file.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If the file is not a model file, is damaged or too large, or needs a later calibd.
    """
    file.check_model_size(Path(path).stat().st_size, f"{path}: it")
    return decode_model(Path(path).read_bytes(), str(path))
