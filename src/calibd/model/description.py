"""Text summaries of a model, for commands and reports."""

from calibd.model.model import Model
from calibd.spectra.optics.recipes import format_recipe


def describe_model(model: Model) -> list[tuple[str, str]]:
    """Return the model's provenance, inputs and contents as (label, text) pairs."""
    provenance, samples = model.provenance, model.primary.calibration
    provisional = ", provisional" if provenance.provisional else ""
    is_cropped = len(model.used_axis) < len(model.axis)
    properties = {
        "model": model.id,
        "made by": f"{provenance.origin} ({provenance.method}){provisional}",
        "parent": provenance.parent,
        "instrument": model.instrument or "any",
        "targets": ", ".join(model.targets),
        "classes": ", ".join(model.predictor.classes),
        "axis": str(model.axis),
        "used": str(model.used_axis) if is_cropped else "",
        "unit": model.unit or "not stated",
        "input": f"THz pulses, as {format_recipe(model.pulse)}" if model.pulse else "",
        "calibration": f"{len(samples.ids)} spectra" if samples else "not in the file",
        "standards": ", ".join(model.standards.ids) if model.standards else "",
        "limits": f"T² and Q, {len(model.domain.variances)} components" if model.domain else "",
    }
    return [(label, text) for label, text in properties.items() if text]


def format_fit_summary(model: Model) -> list[str]:
    """Return a line of validation metrics for each target, followed by the model's notes."""
    metrics = model.provenance.metrics
    component_counts = dict(zip(model.targets, model.primary.components, strict=False))
    lines = []
    for target in dict.fromkeys(name for row in metrics.values() for name in row):
        parts = [f"{key} {row[target]:.4g}" for key, row in metrics.items() if target in row]
        if target in component_counts and model.provenance.origin == "fit":
            count = component_counts[target]
            parts.append(f"{count} component{'s' * (count > 1)}")
        lines.append(f"{target}: {', '.join(parts)}")
    return [*lines, *model.provenance.notes]
