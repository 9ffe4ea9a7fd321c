"""The registry of transfer methods, keyed by the name that `--method` takes."""

from difflib import get_close_matches

from calibd.errors import InputError
from calibd.transfer.auto import Auto
from calibd.transfer.base import TransferMethod
from calibd.transfer.cca import CCA
from calibd.transfer.dosc import DOSC
from calibd.transfer.ds import DS
from calibd.transfer.dtw import DTW
from calibd.transfer.jsda import JSDA
from calibd.transfer.msc import MSC
from calibd.transfer.offset import Offset
from calibd.transfer.pds import PDS
from calibd.transfer.rebuild import Rebuild
from calibd.transfer.rf_dosc import RFDOSC
from calibd.transfer.sbc import SBC
from calibd.transfer.shenk import Shenk
from calibd.transfer.sst import SST
from calibd.transfer.tcr import TCR

METHODS: dict[str, type[TransferMethod]] = {
    "auto": Auto,
    "rebuild": Rebuild,
    "dtw": DTW,
    "jsda": JSDA,
    "rf-dosc": RFDOSC,
    "dosc": DOSC,
    "pds": PDS,
    "ds": DS,
    "sst": SST,
    "shenk": Shenk,
    "cca": CCA,
    "sbc": SBC,
    "offset": Offset,
    "msc": MSC,
    "tcr": TCR,
}


def create_method(name: str) -> TransferMethod:
    """Create the estimator that `METHODS` registers as `name`, with default parameters.

    Raises
    ------
    InputError
        If `name` is not registered. The message suggests the closest name.
    """
    if name not in METHODS:
        hint = "".join(f"did you mean {match}? " for match in get_close_matches(name, METHODS, 1))
        raise InputError(f"no transfer method {name!r}; {hint}choose from {', '.join(METHODS)}")
    return METHODS[name]()
