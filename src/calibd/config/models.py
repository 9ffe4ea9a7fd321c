"""Loading of the model files that the configuration names."""

from calibd.config.settings import InstrumentSettings
from calibd.errors import InputError
from calibd.model.model import Model, load


def load_configured_models(instrument: InstrumentSettings) -> dict[str, Model]:
    """Load the models of `instrument`, by product.

    Raises
    ------
    InputError
        If a file cannot be read, or its model was transferred to another instrument.
    """
    models = {}
    for product, path in instrument.model_files.items():
        try:
            models[product] = load(path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        check_model_instrument(models[product], instrument.name, str(path))
    return models


def check_model_instrument(model: Model, instrument: str, source: str) -> None:
    """Raise InputError, naming `source`, if `model` was transferred to another `instrument`."""
    if model.instrument not in ("", instrument):
        raise InputError(
            f"{source} was made for the instrument {model.instrument!r}, not {instrument!r}; "
            f"transfer the primary model with --instrument {instrument}"
        )
