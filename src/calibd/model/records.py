"""The data from which a model was fitted, which later transfers and refits start from."""

from msgspec import Struct, field

from calibd.arrays import Floats
from calibd.model.domain import Interval
from calibd.model.predictor import AnyPredictor
from calibd.model.steps import Step
from calibd.spectra.axis import Axis


class CalibrationSet(Struct, frozen=True, eq=False):
    """The calibration samples, as measured on the primary.

    Attributes
    ----------
    ids : tuple of str
    spectra : ndarray of shape (samples, channels)
        On `Primary.axis`, before preprocessing.
    values : ndarray of shape (samples, numeric targets)
        Lab values, NaN where missing.
    labels : tuple of str
        Each sample's class, for a classifier.
    """

    ids: tuple[str, ...]
    spectra: Floats
    values: Floats
    labels: tuple[str, ...] = ()


class Primary(Struct, frozen=True, eq=False):
    """The calibration as it was fitted on the primary instrument.

    Attributes
    ----------
    axis : Axis
        The channels in use, after any crop.
    unit : str
        The signal unit of the calibration spectra.
    preprocessing : tuple of Step
        From `axis` to the input of the regression.
    predictor : Predictor
        The whole chain from `axis`, including the preprocessing.
    components : tuple of int
        The number of PLS components of each target; empty for other models.
    error : ndarray of shape (targets,) or None
        The RMSECV.
    calibration : CalibrationSet or None
        None if the model was imported without one.
    interval : Interval or None
        The prediction interval on the primary.
    preprocessing_given : bool
        Whether the user specified `preprocessing`; if not, a transfer may select another.
    """

    axis: Axis
    unit: str
    preprocessing: tuple[Step, ...]
    predictor: AnyPredictor = field(name="head")
    components: tuple[int, ...] = ()
    error: Floats | None = None
    calibration: CalibrationSet | None = None
    interval: Interval | None = None
    preprocessing_given: bool = False


class Standards(Struct, frozen=True, eq=False):
    """Transfer standards: samples that were scanned on both instruments.

    Attributes
    ----------
    ids : tuple of str
    primary : ndarray of shape (standards, channels of `Primary.axis`)
    secondary : ndarray of shape (standards, channels of `Model.used_axis`)
    values : ndarray of shape (standards, targets)
        Lab values, NaN where missing.
    """

    ids: tuple[str, ...]
    primary: Floats
    secondary: Floats
    values: Floats


class Provenance(Struct, frozen=True):
    """How a model was produced.

    Attributes
    ----------
    origin : str
        "fit", "import", "transfer" or "refit".
    method : str
        For example "pls", "auto" or "explained".
    parent : str
        The id of the model from which this one was derived.
    provisional : bool
        Whether it includes a correction that no standard or lab value has confirmed.
    metrics : dict
        Validation metrics by name, then by target.
    notes : tuple of str
        Messages for the user: selected settings, excluded samples and disabled features.
    """

    origin: str
    method: str
    parent: str = ""
    provisional: bool = False
    metrics: dict[str, dict[str, float]] = field(default_factory=dict, name="figures")
    notes: tuple[str, ...] = ()
