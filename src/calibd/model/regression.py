"""The linear predictor: chains of steps that end in a matrix product."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.model.shapes import (
    MAX_STEPS,
    MAX_WEIGHT_COLUMNS,
    check_array,
    check_condition,
    check_steps,
)
from calibd.model.steps import LinearStep, Step, apply_steps


class Term(Struct, frozen=True, eq=False):
    """`steps`, followed by a product with the (output channels, targets) `weights`."""

    steps: tuple[Step, ...]
    weights: Floats

    def __call__(self, spectra: Floats) -> Floats:
        return apply_steps(self.steps, spectra) @ self.weights


class Regression(Struct, frozen=True, eq=False, tag="regression"):
    """A `Predictor` that sums its terms.

    Attributes
    ----------
    terms : tuple of Term
        Usually one. An average of chains that differ in a nonlinear step has one for each chain.
    intercept : ndarray of shape (targets,)
    """

    terms: tuple[Term, ...]
    intercept: Floats

    classes: ClassVar[tuple[str, ...]] = ()
    predicts_numbers: ClassVar[bool] = True

    @classmethod
    def from_steps(cls, steps: Sequence[Step], weights: Floats, intercept: Floats) -> Regression:
        """Build the folded regression `steps(x) · weights + intercept`."""
        return _fold_terms([Term(tuple(steps), weights)], intercept)

    @property
    def linear_form(self) -> Regression:
        """This regression itself."""
        return self

    def __call__(self, spectra: Floats) -> Floats:
        """Map (scans, channels) spectra to (scans, targets) predictions."""
        return sum((term(spectra) for term in self.terms), self.intercept)

    def classify(self, spectra: Floats) -> dict[str, list[str] | Floats]:
        """Return no class fields."""
        return {}

    def prepend_steps(self, steps: Sequence[Step]) -> Regression:
        """Return this regression applied to the output of `steps`, folded."""
        terms = [Term((*steps, *term.steps), term.weights) for term in self.terms]
        return _fold_terms(terms, self.intercept)

    def compute_probe(self, spectra: Floats) -> Floats:
        """Return no columns, since the predictions use every array."""
        return np.empty((len(spectra), 0))

    def check_shapes(self, channel_count: int, target_count: int) -> None:
        """Raise ValueError unless the arrays map `channel_count` inputs to `target_count`."""
        step_count = sum(1 + len(term.steps) for term in self.terms)
        check_condition(step_count <= MAX_STEPS, "too many steps")
        check_condition(len(self.terms) * target_count <= MAX_WEIGHT_COLUMNS, "too many terms")
        check_array("intercept", self.intercept, target_count)
        for term in self.terms:
            output_count = check_steps(term.steps, channel_count)
            check_array("weights", term.weights, output_count, target_count)


def _fold_terms(terms: Sequence[Term], intercept: Floats) -> Regression:
    """Absorb trailing linear steps into the weights, and sum the terms with the same chain."""
    # Steps compare by identity, so terms merge only when they share the same step objects.
    merged: dict[tuple[Step, ...], Floats] = {}
    for term in terms:
        steps, weights = term.steps, term.weights
        while steps and isinstance(last := steps[-1], LinearStep):
            intercept = intercept + last.offset @ weights
            steps, weights = steps[:-1], last.pull_back(weights)
        merged[steps] = merged[steps] + weights if steps in merged else weights
    return Regression(tuple(Term(*term) for term in merged.items()), intercept)


def average_regressions(
    regressions: Sequence[Regression], weights: Sequence[float | Floats]
) -> Regression:
    """Return the weighted sum of `regressions`; each weight is a scalar or a (targets,) array."""
    pairs = list(zip(regressions, weights, strict=True))
    terms = [Term(t.steps, t.weights * weight) for part, weight in pairs for t in part.terms]
    zero = 0 * regressions[0].intercept
    return _fold_terms(terms, sum((part.intercept * weight for part, weight in pairs), zero))
