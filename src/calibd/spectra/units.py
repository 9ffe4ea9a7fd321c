"""Signal units (absorbance, transmittance, reflectance, Kubelka–Munk) and their conversion."""

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError

# The value of each linear unit at an intensity ratio of 1.
_FULL_SCALE = {
    "transmittance": 1.0,
    "reflectance": 1.0,
    "percent_transmittance": 100.0,
    "percent_reflectance": 100.0,
}
SIGNAL_UNITS = ("absorbance", *_FULL_SCALE, "kubelka_munk")
_UNIT_ALIASES = {
    "kubelka-munk": "kubelka_munk",
    "r": "reflectance",
    "%r": "percent_reflectance",
    **dict.fromkeys(("a", "abs", "au", "log(1/r)", "log(1/t)"), "absorbance"),
    **dict.fromkeys(("t", "transmission"), "transmittance"),
    **dict.fromkeys(("%t", "%", "percent"), "percent_transmittance"),
    **{unit: unit for unit in ("", *SIGNAL_UNITS)},
}


def parse_signal_unit(text: str) -> str:
    """Return the member of `SIGNAL_UNITS` that `text` spells, or "" for an unspecified unit.

    Raises
    ------
    InputError
        If `text` is no known unit.
    """
    if (unit := _UNIT_ALIASES.get(text.strip().lower())) is None:
        raise InputError(f"unknown unit {text!r}; use one of {', '.join(SIGNAL_UNITS)}")
    return unit


def convert_signal(values: Floats, source: str, target: str) -> Floats:
    """Convert spectra between signal units, through the intensity ratio R.

    Absorbance is −log₁₀ R, and the Kubelka–Munk function is (1 − R)² / 2R. Neither is finite
    where R ≤ 0.

    Parameters
    ----------
    values : array of any shape
    source : str
        The unit of `values`. If it is "", they are returned unchanged.
    target : str
        The requested unit. "" means absorbance, which a model without a unit is assumed to use.

    Raises
    ------
    InputError
        If the units differ and either is not in `SIGNAL_UNITS`.
    """
    target = target or "absorbance"
    if not source or source == target:
        return values
    if source not in SIGNAL_UNITS or target not in SIGNAL_UNITS:
        raise InputError(f"values in {source} cannot be converted to {target}")
    with np.errstate(all="ignore"):
        return _from_ratio(_to_ratio(values, source), target)


def _to_ratio(values: Floats, unit: str) -> Floats:
    if unit == "absorbance":
        return 10.0**-values
    if unit == "kubelka_munk":
        return 1 / (1 + values + np.sqrt(values * (values + 2)))
    return values / _FULL_SCALE[unit]


def _from_ratio(ratio: Floats, unit: str) -> Floats:
    if unit == "absorbance":
        return -np.log10(ratio)
    if unit == "kubelka_munk":
        return np.where(ratio > 0, (1 - ratio) ** 2 / (2 * ratio), np.nan)
    return ratio * _FULL_SCALE[unit]
