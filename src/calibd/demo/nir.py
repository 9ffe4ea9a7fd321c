"""The NIR demo: a transfer, a process upset, a wavelength shift and a lamp change."""

import numpy as np

from calibd.demo.live import DemoClient, print_paragraph, serve_model
from calibd.demo.setups import STANDARD_COUNT, DemoSetup
from calibd.model.model import Model
from calibd.numerics.scale import compute_rms
from calibd.sim import faults
from calibd.spectra.table import Spectra
from calibd.workflows.fit import fit
from calibd.workflows.transfer.adapt import transfer_model
from calibd.workflows.transfer.standards import select_standards

# The approximate number of scans in the scenario, which sets the scan rate.
_TOTAL_SCANS = 1250
_PHASE_SCANS = 150
# A phase that waits for a refit or a request for standards ends after this many scans.
_MAX_WAIT_SCANS = 600
_PRINT_INTERVAL = 30
_LAB_INTERVAL = 40
_UPSET_SD = 2.5
_SHIFT_CHANNELS = 0.5
_SUMMARY_ROW = "{:<22}{:>7}{:>15}{:>13}{:>11}"


async def run_nir_demo(setup: DemoSetup, *, seconds: float, listen: str | None) -> None:
    """Fit and transfer a model, and stream scans for about `seconds`, with HTTP on `listen`."""
    primary = fit(setup.calibration, [setup.target])
    rows = [setup.samples.ids.index(name) for name in select_standards(primary, STANDARD_COUNT)]
    standards = setup.samples.take(rows)
    model = transfer_model(primary, setup.instrument.scan_table(standards))
    print_paragraph(
        f"{setup.description}. A model of {setup.target} was fitted on {len(setup.calibration)} "
        f"samples on the primary, and transferred with {len(rows)} standards. The secondary's "
        "scans now go through an MQTT broker to the daemon. ± is the 95% interval for a lab value, "
        "and so includes the lab's own error."
    )
    async with serve_model(model, listen=listen, rate=_TOTAL_SCANS / seconds) as client:
        scenario = _NirScenario(setup, primary, standards, client)
        await scenario.run()
    scenario.print_summary()


class _NirScenario:
    def __init__(
        self, setup: DemoSetup, primary: Model, standards: Spectra, client: DemoClient
    ) -> None:
        self._setup = setup
        self._primary = primary
        self._standards = standards
        self._client = client
        self._scan_count = 0
        # By phase: each scan's true, uncorrected and corrected value, NaN if withheld.
        self._phases: dict[str, list[tuple[float, float, float]]] = {}

    async def run(self) -> None:
        setup = self._setup
        _print_heading("1. The transferred model follows the process.")
        await self._stream_scans("after the transfer", _PHASE_SCANS, with_lab=True)

        _print_heading(f"2. The process is upset: {setup.target} rises. That is no drift.")
        setup.process.shift_sd = _UPSET_SD
        await self._stream_scans("in the process upset", 2 * _PHASE_SCANS)
        setup.process.shift_sd = 0.0
        await self._stream_scans("after the upset", _PHASE_SCANS)

        _print_heading(f"3. The wavelength axis shifts by {_SHIFT_CHANNELS} channels, unannounced.")
        setup.instrument.faults.append(faults.shift_axis(_SHIFT_CHANNELS))
        await self._recover_from_fault("axis shifted", "after its refit")

        _print_heading("4. The lamp is changed. Process scans alone cannot correct that.")
        setup.instrument.faults.append(faults.change_lamp())
        await self._recover_from_fault("lamp changed", "after that refit", with_lab=True)

    async def _recover_from_fault(
        self, fault_phase: str, recovery_phase: str, *, with_lab: bool = False
    ) -> None:
        """Stream until the daemon refits or requests standards, scan them if so, and continue."""
        first_event = len(self._client.events)
        for _ in range(_MAX_WAIT_SCANS):
            await self._stream_scans(fault_phase, 1)
            if {"model_activated", "standards_needed"} & set(self._client.events[first_event:]):
                break
        if "model_activated" not in self._client.events[first_event:]:
            await self._stream_scans(fault_phase, 2 * _PRINT_INTERVAL)
            print_paragraph("The standards are scanned, as the advice asks.", "  ** ")
            scans = self._setup.instrument.scan_table(self._standards)
            for name, values in zip(scans.ids, scans.values, strict=True):
                await self._client.send_scan({"standard": name, "values": values.tolist()})
            await self._stream_scans(fault_phase, 2)
            await self._client.wait_until_idle()
        await self._stream_scans(recovery_phase, _PHASE_SCANS, with_lab=with_lab)

    async def _stream_scans(self, phase: str, scan_count: int, *, with_lab: bool = False) -> None:
        target, predictor = self._setup.target, self._primary.predictor
        samples = self._setup.process.draw_samples(scan_count)
        spectra = self._setup.instrument.scan(samples.spectra)
        uncorrected = predictor(self._primary.conform(spectra, self._setup.samples.axis))[:, 0]
        for values, truth, raw in zip(spectra, samples.values[:, 0], uncorrected, strict=True):
            # At the demo's scan rate, a one-second fit would last a whole phase.
            await self._client.wait_until_idle()
            self._scan_count += 1
            has_lab_value = with_lab and self._scan_count % _LAB_INTERVAL == 0
            sample = f"lab{self._scan_count}" if has_lab_value else ""
            message = {"counter": self._scan_count, "sample": sample, "values": values.tolist()}
            result = await self._client.send_scan(message)
            if sample:
                lab_message = {"sample": sample, "values": {target: float(truth)}}
                await self._client.publish_json("lab", lab_message)
            value = np.nan if result[target] is None else result[target]
            self._phases.setdefault(phase, []).append((truth, raw, value))
            if self._scan_count % _PRINT_INTERVAL == 0:
                text = "-"
                if not np.isnan(value):
                    text = f"{value:.2f} ± {result[f'{target}_high'] - value:.2f}"
                _print_row(self._scan_count, f"{truth:.2f}", f"{raw:.2f}", text, result["status"])

    def print_summary(self) -> None:
        print()
        print(_SUMMARY_ROW.format("RMSEP", "scans", "with a number", "uncorrected", "corrected"))
        for phase, rows in self._phases.items():
            truth, raw, corrected = np.array(rows).T
            has_value = np.isfinite(corrected)
            raw_rmsep = f"{compute_rms(raw - truth):.3f}"
            rmsep = f"{compute_rms((corrected - truth)[has_value]):.3f}" if has_value.any() else "-"
            fraction = f"{has_value.mean():.0%}"
            print(_SUMMARY_ROW.format(phase, truth.size, fraction, raw_rmsep, rmsep))


def _print_heading(text: str) -> None:
    print()
    print_paragraph(text)
    _print_row("scan", "truth", "uncorrected", "corrected", "status")


def _print_row(scan: object, truth: str, raw: str, corrected: str, status: str) -> None:
    print(f"{scan:>9}{truth:>9}{raw:>13}{corrected:>16}  {status}", flush=True)
