"""Calibration transfer methods, as scikit-learn estimators."""

from calibd.transfer.auto import Auto
from calibd.transfer.base import ModelMethod, SpectralMap, TransferMethod
from calibd.transfer.cca import CCA
from calibd.transfer.data import TransferData
from calibd.transfer.dosc import DOSC
from calibd.transfer.ds import DS
from calibd.transfer.dtw import DTW
from calibd.transfer.jsda import JSDA
from calibd.transfer.msc import MSC
from calibd.transfer.offset import Offset
from calibd.transfer.pds import PDS
from calibd.transfer.rebuild import Rebuild
from calibd.transfer.registry import METHODS
from calibd.transfer.rf_dosc import RFDOSC
from calibd.transfer.sbc import SBC
from calibd.transfer.shenk import Shenk
from calibd.transfer.sst import SST
from calibd.transfer.tcr import TCR

__all__ = [
    "CCA",
    "DOSC",
    "DS",
    "DTW",
    "JSDA",
    "METHODS",
    "MSC",
    "PDS",
    "RFDOSC",
    "SBC",
    "SST",
    "TCR",
    "Auto",
    "ModelMethod",
    "Offset",
    "Rebuild",
    "Shenk",
    "SpectralMap",
    "TransferData",
    "TransferMethod",
]
