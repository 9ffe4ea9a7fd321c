"""Calibration transfer for NIR and THz spectrometers, served live over MQTT."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `calibd --help` and the daemon do not load scikit-learn.
_MODULE_BY_NAME = {
    "Axis": "calibd.spectra.axis",
    "CalibdError": "calibd.errors",
    "InputError": "calibd.errors",
    "Model": "calibd.model.model",
    "Prediction": "calibd.model.prediction",
    "Spectra": "calibd.spectra.table",
    "Status": "calibd.status",
    "compare": "calibd.workflows.compare",
    "fit": "calibd.workflows.fit",
    "from_sklearn": "calibd.workflows.importers.pipeline",
    "load": "calibd.model.model",
    "read_spectra": "calibd.io.readers",
    "save": "calibd.model.file",
    "select_standards": "calibd.workflows.transfer.standards",
    "transfer_model": "calibd.workflows.transfer.adapt",
    "validate": "calibd.workflows.validate",
}
_LAZY_PACKAGES = ("thz", "transfer")

__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name in _LAZY_PACKAGES:
        return import_module(f"calibd.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'calibd' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted([*_MODULE_BY_NAME, *_LAZY_PACKAGES])
