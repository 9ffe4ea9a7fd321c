"""The reports of `thz optics` and `thz features`."""

from collections.abc import Mapping, Sequence

import numpy as np

from calibd.numerics.rvm.solver import RvmFit
from calibd.report.figures import BLUE, GREY, ORANGE, draw_figure, format_axis_label
from calibd.report.page import Sections, render_page
from calibd.report.tables import PercentCell, Table
from calibd.spectra.optics.analysis import Optics
from calibd.spectra.pulse import Measurement
from calibd.spectra.table import Spectra

_FREQUENCY_LABEL = "frequency (THz)"
_MAX_PLOTTED_SPECTRA, _MAX_LISTED_SPECTRA = 8, 500


def render_optics_report(measurement: Measurement, optics: Optics, files: Mapping[str, str]) -> str:
    """Return the HTML of a report on the pulses and optical constants. `files` names the inputs."""
    low, high = optics.frequency_thz[[0, -1]]
    with draw_figure("The pulses and their spectra. The usable band is shaded.", 2) as pulses:
        time_panel, spectrum_panel = pulses.panels
        for name, colour in ("reference", GREY), ("sample", BLUE):
            pulse = getattr(measurement, name)
            time_panel.plot(pulse.time_ps, pulse.signal, color=colour, lw=0.8, label=name)
            frequencies = np.fft.rfftfreq(pulse.signal.size, float(np.diff(pulse.time_ps).mean()))
            mask = (frequencies > 0) & (frequencies < 2 * high)
            amplitude = np.abs(np.fft.rfft(pulse.signal))
            spectrum_panel.semilogy(frequencies[mask], amplitude[mask], color=colour, lw=0.8)
        time_panel.set(xlabel="time (ps)", ylabel="field")
        time_panel.legend()
        spectrum_panel.axvspan(low, high, color=BLUE, alpha=0.08, lw=0)
        spectrum_panel.yaxis.set_major_formatter("{x:g}")
        spectrum_panel.set(xlabel=_FREQUENCY_LABEL, ylabel="amplitude")

    summary = f"The spectrum is above the noise floor from {low:.2f} to {high:.2f} THz."
    curves = {"delay (ps)": optics.delay_ps, "absorbance": optics.absorbance}
    if measurement.thickness_mm is not None:
        summary += f" Its median refractive index is {np.median(optics.n):.3f}."
        files = {**files, "Thickness": f"{measurement.thickness_mm:g} mm"}
        curves = {"refractive index n": optics.n, "α (1/cm)": optics.absorption_per_cm, **curves}
    caption = "Delay and absorbance are as measured: they include reflection losses and echoes."
    with draw_figure(caption, len(curves), height=2.8) as figure:
        for panel, (name, values) in zip(figure.panels, curves.items(), strict=True):
            panel.plot(optics.frequency_thz, values, color=BLUE, lw=1)
            panel.set(xlabel=_FREQUENCY_LABEL, ylabel=name)
    return render_page("THz optics", summary, files, {"Measurement": [pulses], "Result": [figure]})


def render_features_report(
    spectra: Spectra, fits: Sequence[RvmFit], files: Mapping[str, str]
) -> str:
    """Return the HTML of a report on the KO-RVM fit of each spectrum. `files` names the inputs."""
    x, plotted_count = spectra.axis.values, min(len(fits), _MAX_PLOTTED_SPECTRA)
    caption = "Grey is the spectrum, blue the sum of its Gaussians, and orange their centres."
    caption += f" The first {plotted_count} are shown." if plotted_count < len(fits) else ""
    with draw_figure(caption, plotted_count, height=2.6) as figure:
        for row, panel in enumerate(figure.panels):
            curve, label = fits[row].curve, format_axis_label(spectra.axis)
            panel.plot(x, spectra.values[row], color=GREY, lw=0.6, alpha=0.6, rasterized=True)
            panel.plot(x, curve(x), color=BLUE, lw=1.1)
            panel.plot(curve.centers, curve(curve.centers), "o", color=ORANGE, ms=3.5, mew=0)
            panel.set(title=spectra.ids[row], xlabel=label, ylabel=spectra.unit)

    rows = [
        (name, len(fit.curve), PercentCell(len(fit.curve) / x.size), fit.noise)
        for name, fit in zip(spectra.ids, fits, strict=True)
    ]
    header = ["id", "Gaussians", "of the points", "noise"]
    sections: Sections = {
        "Notes": [list(spectra.notes)],
        "Reconstructions": [figure],
        "Spectra": [Table(header, rows[:_MAX_LISTED_SPECTRA])],
    }
    median_count = np.median([len(fit.curve) for fit in fits])
    summary = f"A typical spectrum of {x.size:,} points is described by {median_count:g} Gaussians."
    return render_page("KO-RVM features", summary, {**files, "Axis": str(spectra.axis)}, sections)
