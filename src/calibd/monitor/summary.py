"""An instrument's current state and advice, for the status topic, the metrics and the web page."""

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.monitor.classification import ServiceState
from calibd.monitor.lifecycle import Lifecycle, LifecycleStage
from calibd.monitor.product import Product
from calibd.status import Status

_STAGES = tuple(LifecycleStage)


class ProductSummary(Struct, frozen=True, kw_only=True):
    """One product's model and drift statistics.

    Attributes
    ----------
    candidate
        The id of the model that awaits approval, or "".
    shadow
        The candidate's statistics: "scans", the fraction "share_with_number" that it predicted, and
        by target the mean of its prediction minus the active model's.
    drift
        Each drift statistic by name, as a ratio to its alarm limit.
    lab_bias, lab_residual
        By target: the prediction minus the lab value, as a robust mean and for the latest sample.
    """

    model: str
    candidate: str = ""
    provisional: bool = False
    shadow: dict[str, float] = {}
    drift: dict[str, float] = {}
    lab_bias: dict[str, float] = {}
    lab_residual: dict[str, float] = {}


class Summary(Struct, frozen=True, eq=False, kw_only=True):
    """The state of an instrument. One with a single model has the single product "".

    Attributes
    ----------
    status
        Of the latest scan, or `check` during service and warm-up.
    advice
        One sentence that tells the operator what to do, or "".
    stage
        The stage with the highest precedence among the products.
    product
        The key in `products` of the product that is running.
    missed_scans
        The total of the gaps in `counter`.
    spectrum : (channels,) or None
        The latest scan on the used axis of the model `spectrum_model`, before any correction.
    """

    status: Status
    advice: str
    stage: LifecycleStage
    epoch: int
    product: str
    products: dict[str, ProductSummary]
    missed_scans: int = 0
    spectrum: Floats | None = None
    spectrum_model: str = ""


def build_summary(lifecycle: Lifecycle, spectrum: Floats | None, spectrum_model: str) -> Summary:
    """Summarize an instrument whose latest `spectrum` was scored by `spectrum_model`."""
    state, products = lifecycle.context.state, lifecycle.products
    classifier = state.classifier
    running = lifecycle.find_product(classifier.label or classifier.context.product)
    running = running or next(iter(products.values()), None)
    stages = map(lifecycle.get_stage, products.values())
    return Summary(
        status=state.status if classifier.service_state is ServiceState.OPERATING else Status.CHECK,
        advice=_get_advice(lifecycle, running),
        stage=max(stages, key=_STAGES.index, default=LifecycleStage.WATCHING),
        epoch=state.epoch,
        product=running.name if running else "",
        products={k: _summarize_product(v, state.references.drift) for k, v in products.items()},
        missed_scans=state.counter.missed,
        spectrum=spectrum if spectrum is not None and np.isfinite(spectrum).any() else None,
        spectrum_model=spectrum_model,
    )


def _summarize_product(product: Product, reference_drift: dict[str, float]) -> ProductSummary:
    active, candidate = product.lineage.active, product.lineage.candidate
    return ProductSummary(
        model=active.model,
        candidate=candidate.version.model if candidate else "",
        provisional=active.provisional,
        shadow=candidate.get_statistics() if candidate else {},
        drift=(product.detector.get_alarm_ratios() if product.detector else {}) | reference_drift,
        lab_bias=product.labs.bias,
        lab_residual=product.labs.residual,
    )


def _get_advice(lifecycle: Lifecycle, running: Product | None) -> str:
    """Return the most urgent advice. The `running` product precedes the others."""
    state = lifecycle.context.state
    if state.classifier.service_state is ServiceState.IN_SERVICE:
        return "End the service when the work is done."
    if state.classifier.service_state is ServiceState.WARMING_UP:
        return "Wait for the warm-up to end."
    if standard := state.classifier.next_standard:
        return f"Put standard {standard} in the beam."
    if state.status is Status.FAILURE:
        return f"Check the instrument and its messages: {state.reason}."
    if reason := state.references.stale_reason:
        return f"{reason.capitalize()}."
    for product in sorted(lifecycle.products.values(), key=lambda other: other is not running):
        if advice := _get_product_advice(product, lifecycle.get_stage(product)):
            return advice if product is running else f"For {product.name}: {advice}"
    if state.status is Status.OUT_OF_SPEC:
        return "Check that the right product is in the beam."
    if running and running.lineage.active.provisional:
        return "Scan a standard or send a lab value, to confirm the correction."
    if state.is_check_overdue(state.received):
        return "Scan a standard or send a lab value: a check is overdue."
    if running and running.detector and (target := running.detector.shifted_target):
        return f"Look at the process: {target} has moved."
    return ""


def _get_product_advice(product: Product, stage: LifecycleStage) -> str:
    candidate = product.lineage.candidate
    if stage is LifecycleStage.FITTING:
        return "Wait: a new model is being fitted."
    if stage is LifecycleStage.DRIFT_DETECTED:
        return "Have the instrument checked: it has drifted, and the policy allows no refit."
    if product.state.needs_standards or product.standards.alarm or product.lineage.pending_deploy:
        request = product.format_standards_request()
        if candidate:
            return f"{request[:-1]}, or approve model {candidate.version.model}."
        return request
    if candidate:
        return f"Review model {candidate.version.model}, and approve it if it is right."
    if product.in_alarm:
        return "Wait: drift was found, and evidence is being gathered."
    if product.labs.alarm:
        return f"Check the lab values, and send more: {product.labs.alarm}."
    return ""
