"""SVG figures for a report, in one style. Only this module imports matplotlib."""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.spectra.axis import Axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The Okabe–Ito palette, which is safe for colour-vision deficiencies.
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#6b7280"
COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#000000")
_WIDTH_INCHES = 9.6
# More spectra in one panel only enlarge the file.
_MAX_LINES = 40
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "calibd",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "legend.frameon": False,
}
_AXIS_NAMES = {"nm": "wavelength", "um": "wavelength", "cm-1": "wavenumber", "THz": "frequency"}


class Figure(Struct):
    """A captioned figure: `panels` to draw on, and its SVG `data_uri` once it is rendered."""

    caption: str
    panels: list[Axes]
    data_uri: str = ""


def require_matplotlib() -> None:
    """Raise InputError if matplotlib, an optional dependency, is not installed."""
    if find_spec("matplotlib") is None:
        raise InputError('a report needs matplotlib; install the extra "calibd[report]"')


@contextmanager
def draw_figure(
    caption: str, count: int = 1, *, columns: int = 2, height: float = 3.2, share_y: bool = False
) -> Iterator[Figure]:
    """Yield a figure to draw on, and render it when the block ends.

    Parameters
    ----------
    count, columns : int
        The number of panels, and the most in one row.
    height : float
        Of each row, in inches.
    share_y : bool
        Whether all panels have the same y limits.
    """
    require_matplotlib()
    import matplotlib.figure

    columns = min(columns, count)
    rows = math.ceil(count / columns)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # Text stays text in the SVG, so the browser's fonts supply the glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        canvas = matplotlib.figure.Figure((_WIDTH_INCHES, height * rows), layout="constrained")
        panels = list(canvas.subplots(rows, columns, squeeze=False, sharey=share_y).flat)
        for unused in panels[count:]:
            unused.remove()
        yield (figure := Figure(caption, panels[:count]))
        svg = io.BytesIO()
        canvas.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    figure.data_uri = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def format_axis_label(axis: Axis) -> str:
    """Return a label such as "wavelength (nm)"."""
    return f"{_AXIS_NAMES.get(axis.unit, 'axis')} ({axis.unit})" if axis.unit else "axis"


def plot_spectra(panel: Axes, axis: Axis, spectra: Floats, colour: str, label: str = "") -> None:
    """Plot (scans, channels) `spectra` as thin lines, evenly subsampled if there are many."""
    rows = spectra[:: math.ceil(len(spectra) / _MAX_LINES)]
    lines = panel.plot(axis.values, rows.T, color=colour, lw=0.7, alpha=0.65, rasterized=True)
    lines[0].set_label(label)
    panel.set(xlabel=format_axis_label(axis), xlim=(axis.values.min(), axis.values.max()))


def plot_parity(panel: Axes, reference: Floats, predicted: Floats, colour: str, label: str) -> None:
    """Plot (samples,) `predicted` against `reference`, with the identity line."""
    panel.plot(reference, predicted, "o", color=colour, ms=4.5, alpha=0.8, mew=0, label=label)
    centre = float(np.nanmean(reference))
    panel.axline((centre, centre), slope=1, color=GREY, lw=0.8, zorder=1)
    panel.set_ylabel("predicted")


def set_log_ticks(panel: Axes, counts: Floats) -> None:
    """Make the x axis logarithmic, with ticks only at `counts`."""
    panel.set_xscale("log")
    panel.set_xticks(counts, [f"{count:g}" for count in counts])
    panel.minorticks_off()
