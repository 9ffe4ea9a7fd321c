"""Feature models and classifiers for THz and NIR spectra, as scikit-learn estimators."""

from calibd.thz.classifier import SpectralClassifier
from calibd.thz.kpca import RadialBasisKPCA, class_separation
from calibd.thz.library import SpectralLibrary
from calibd.thz.rvm import KernelOptimizedRVM

__all__ = [
    "KernelOptimizedRVM",
    "RadialBasisKPCA",
    "SpectralClassifier",
    "SpectralLibrary",
    "class_separation",
]
