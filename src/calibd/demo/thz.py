"""The THz demo: materials classified from raw pulses on a second instrument, which then drifts."""

import numpy as np

from calibd.demo.live import DemoClient, print_paragraph, serve_model
from calibd.messages.scans import get_pulse_fields
from calibd.sim import thz
from calibd.sim.thz import MATERIALS, UNKNOWN_MATERIALS, Material, draw_slabs, measure_slabs
from calibd.workflows.classify import fit_classifier
from calibd.workflows.transfer.adapt import transfer_model

_TARGET = "material"
_SAMPLE_COUNT, _STANDARD_COUNT = 80, 8
_PHASE_SCANS = 10
_TOTAL_SCANS = 4 * _PHASE_SCANS
_PRIMARY = thz.ThzInstrument()
_SECONDARY = thz.ThzInstrument(
    points=900,
    step_ps=0.06,
    start_ps=100,
    peak_ps=108,
    width_ps=0.33,
    gain=40,
    noise=0.01,
    defocus=0.15,
)


async def run_thz_demo(*, seconds: float, listen: str | None) -> None:
    """Fit and transfer a classifier, and stream for about `seconds`, with HTTP on `listen`."""
    rng = np.random.default_rng(0)
    calibration = measure_slabs(_PRIMARY, draw_slabs(rng, _SAMPLE_COUNT), rng)
    primary = fit_classifier(calibration, _TARGET).model
    standards = draw_slabs(rng, _STANDARD_COUNT)
    secondary = measure_slabs(_SECONDARY, standards, rng)
    model = transfer_model(primary, secondary, measure_slabs(_PRIMARY, standards, rng))
    print_paragraph(
        f"Two simulated THz instruments. A {primary.provenance.method} model was trained on "
        f"{', '.join(MATERIALS)} from {_SAMPLE_COUNT} pulses on the primary, and transferred with "
        f"{_STANDARD_COUNT} standards. The secondary's raw pulses now go through an MQTT broker to "
        "the daemon."
    )
    async with serve_model(model, listen=listen, rate=_TOTAL_SCANS / seconds) as client:
        scenario = _ThzScenario(client, rng)
        _print_heading("1. Without a reference pulse there is no result.")
        await scenario.send_samples(1, MATERIALS)
        _print_heading("2. With one, each sample is classified.")
        await scenario.send_reference()
        await scenario.send_samples(_PHASE_SCANS, MATERIALS)
        _print_heading(f"3. An untrained material, {', '.join(UNKNOWN_MATERIALS)}, joins them.")
        await scenario.send_samples(_PHASE_SCANS, MATERIALS | UNKNOWN_MATERIALS)
        _print_heading(
            "4. The emitter weakens and the delay line drifts. A new reference is the refit."
        )
        scenario.instrument = _SECONDARY.with_drift(gain=0.8, delay_ps=0.06)
        await scenario.send_samples(_PHASE_SCANS // 2, MATERIALS)
        await scenario.send_reference()
        await scenario.send_samples(_PHASE_SCANS, MATERIALS)
    print(
        f"\n{scenario.correct_count} correct, {scenario.wrong_count} misclassified, "
        f"and {scenario.unknown_count} unclassified"
    )


class _ThzScenario:
    def __init__(self, client: DemoClient, rng: np.random.Generator) -> None:
        self.instrument = _SECONDARY
        self.correct_count = self.wrong_count = self.unknown_count = 0
        self._client = client
        self._rng = rng

    async def send_reference(self) -> None:
        pulse = self.instrument.measure_pulse(self._rng)
        result = await self._client.send_scan(get_pulse_fields(pulse) | {"kind": "reference"})
        _print_row("(reference)", "", "-", result["status"])

    async def send_samples(self, count: int, materials: dict[str, Material]) -> None:
        for slab in draw_slabs(self._rng, count, materials):
            pulse = self.instrument.measure_pulse(self._rng, slab.material, slab.true_thickness_mm)
            message = get_pulse_fields(pulse) | {"thickness_mm": slab.thickness_mm}
            result = await self._client.send_scan(message)
            label = result[_TARGET]
            _print_row(slab.name, f"{slab.thickness_mm:.2f}", label or "-", result["status"])
            self.correct_count += label == slab.name
            self.unknown_count += label in (None, "unknown")
            self.wrong_count += label not in (slab.name, None, "unknown")


def _print_heading(text: str) -> None:
    print()
    print_paragraph(text)
    _print_row("truth", "mm", "predicted", "status")


def _print_row(truth: str, thickness: str, label: str, status: str) -> None:
    print(f"{truth:>14}{thickness:>7}{label:>11}  {status}", flush=True)
