"""The interface between a model and whatever turns its corrected spectra into results."""

from collections.abc import Sequence
from typing import Protocol, Self

from calibd.arrays import Floats
from calibd.model.classifiers import Classifier, Fields, Library
from calibd.model.regression import Regression
from calibd.model.steps import Step


class Predictor(Protocol):
    """Maps corrected spectra to numeric targets, to class fields, or to both.

    An implementation is a frozen, tagged `msgspec.Struct` of arrays and plain values, so that it
    can be stored without pickle. Add it to `AnyPredictor` to make it loadable.
    """

    @property
    def classes(self) -> tuple[str, ...]:
        """The class labels; empty if the predictor does not classify."""

    @property
    def predicts_numbers(self) -> bool:
        """Whether the targets are numeric, so that lab values and standards can correct them."""

    @property
    def linear_form(self) -> Regression | None:
        """The equivalent `Regression`, which the scorer fuses and transfer methods rebuild."""

    def __call__(self, spectra: Floats) -> Floats:
        """Map (scans, channels) spectra to (scans, numeric targets); no columns if none."""

    def classify(self, spectra: Floats) -> Fields:
        """Return the class fields of (scans, channels) spectra by suffix; empty if none."""

    def prepend_steps(self, steps: Sequence[Step]) -> Self:
        """Return this predictor applied to the output of `steps`."""

    def compute_probe(self, spectra: Floats) -> Floats:
        """Return (scans, n) self-test values for the arrays that `__call__` does not use."""

    def check_shapes(self, channel_count: int, target_count: int) -> None:
        """Raise ValueError unless the arrays fit these input and output sizes."""


# The registry of implementations: a model file names one of these by its tag.
AnyPredictor = Regression | Classifier | Library
