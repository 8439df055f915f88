"""The active data directory, config resolution, and every use of Qlib's private API."""

import importlib
import inspect
import io
import logging
import os
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import qlib
from qlib.config import C
from qlib.data.cache import H
from qlib.data.ops import Operators
from qlib.utils import get_callable_kwargs
from qlib.workflow import R
from qlib.workflow.expm import ExpManager
from qlib.workflow.recorder import Recorder

from qlib_film.errors import InputError, make_unknown_name_error
from qlib_film.market.reader import QlibDataReader

if sys.platform == "darwin":
    # LightGBM can crash on macOS if torch loads its OpenMP runtime first.
    import lightgbm  # noqa: F401

_CONTRIB_MODELS = "qlib.contrib.model"
# Keyed by the experiment manager, which each `qlib.init` replaces.
_readers: WeakKeyDictionary[Any, QlibDataReader] = WeakKeyDictionary()


def get_active_reader() -> QlibDataReader:
    """Return the reader of Qlib's data directory. It is pinned to one data version until the next run or init."""
    if not C.registered:
        raise InputError("Qlib is not initialised. Call qlib.init(provider_uri=...) first.")
    if R.exp_manager not in _readers:
        _readers[R.exp_manager] = QlibDataReader(Path(C.dpm.get_data_uri("day")))
    return _readers[R.exp_manager]


def reopen_active_reader() -> QlibDataReader:
    """Open the current data version, and clear Qlib's in-memory cache of any earlier one."""
    _readers.pop(R.exp_manager, None)
    H.clear()
    return get_active_reader()


def has_daily_data() -> bool:
    """Return whether Qlib is initialised on a directory with a daily calendar."""
    return any(Path(directory, "calendars", "day.txt").is_file() for directory in C.dpm.provider_uri.values())


def get_active_recorder() -> Recorder | None:
    """Return the running recorder, if any. `R.get_recorder()` would create one."""
    try:
        experiment = R.exp_manager.active_experiment
    except AttributeError:
        return None
    return experiment.active_recorder if experiment else None


def get_custom_operators() -> list[Any]:
    """Return the `custom_ops` that were passed to `qlib.init`."""
    return list(C.get("custom_ops") or [])


def get_registered_operators() -> dict[str, type]:
    """Return the expression operators that Qlib knows, by name, including the user's."""
    return dict(Operators._ops)


def get_init_options() -> dict[str, Any]:
    """Return the arguments of `qlib.init` with which another process reads the same data."""
    names = ("region", "kernels", "custom_ops", "joblib_backend")
    return {name: C[name] for name in names if name in C} | {"provider_uri": dict(C.dpm.provider_uri)}


class NullExpManager(ExpManager):
    """Discards what a model logs. Qlib's own manager would start a new run for it."""

    def get_exp(self, **_: Any) -> "NullExpManager":
        return self

    def _discard(self, *arguments: Any, **options: Any) -> "NullExpManager":
        return self

    get_recorder = log_metrics = log_params = set_tags = save_objects = end_exp = _discard


def init_without_recorder(options: dict[str, Any]) -> None:
    """Initialise Qlib in a worker process that records nothing."""
    manager = {"class": "NullExpManager", "module_path": __name__, "kwargs": {"uri": "", "default_exp_name": None}}
    qlib.init(**options | {"exp_manager": manager, "logging_level": logging.WARNING})


def load_artifact(recorder: Recorder, name: str) -> Any:
    """Unpickle an artifact. Qlib after 0.9.7 restricts the classes of a pickle unless `trusted` is set."""
    options = {"trusted": True} if "trusted" in inspect.signature(recorder.load_object).parameters else {}
    return recorder.load_object(name, **options)


def _is_informative(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("<PRED>")


def configure_logging() -> None:
    """Disable MLflow's artifact progress bars, and Qlib's notice about <PRED>, which a later record fills in."""
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    logging.getLogger("qlib.fill_placeholder").addFilter(_is_informative)


def import_gym_quietly() -> None:
    """Import Gym, as Qlib's strategy module does, without its deprecation notice."""
    if "gym" not in sys.modules:
        with redirect_stderr(io.StringIO()), suppress(ImportError):
            importlib.import_module("gym")


def import_contrib_models_quietly(config: Any) -> None:
    """If `config` names one of Qlib's models, import their package without its notices about optional libraries."""
    if _CONTRIB_MODELS not in sys.modules and _CONTRIB_MODELS in str(config):
        with redirect_stdout(io.StringIO()):
            importlib.import_module(_CONTRIB_MODELS)


def resolve_config(config: Any, default_module: str | None = None) -> tuple[Any, dict[str, Any]]:
    """Return the class and the keyword arguments that a Qlib config names."""
    import_contrib_models_quietly(config)
    try:
        return get_callable_kwargs(config, default_module=default_module)
    except (ImportError, AttributeError, KeyError, FileNotFoundError) as error:
        raise InputError(f"Cannot find the class in {config!r} ({error}). Check its name and module_path.") from None


def check_arguments(cls: type, arguments: dict[str, Any]) -> None:
    """Raise InputError if `arguments` has a name that the constructor of `cls` does not accept."""
    parameters = inspect.signature(cls).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in arguments.keys() - parameters.keys():
            raise make_unknown_name_error(
                f"{cls.__name__} option", name, parameters.keys() - {"recorder", "model", "dataset"}
            )
