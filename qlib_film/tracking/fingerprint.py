"""Keys that tell whether two runs or fits had the same inputs."""

import copyreg
import datetime
import hashlib
import json
from collections.abc import Iterator
from importlib.metadata import version
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

from qlib_film.qlib_adapter import get_custom_operators
from qlib_film.tracking.sources import SourceModule, find_user_modules

TRAINING_TAG, TASK_TAG = "qlib_film.training", "qlib_film.task"


def _reduce_object(value: Any) -> Any:
    """Return what pickle would store. Pickled bytes themselves vary with object identity and imported modules."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(2)
    return (
        reduced
        if isinstance(reduced, str)
        else [list(part) if isinstance(part, Iterator) else part for part in reduced]
    )


def _canonicalise(value: Any, ancestors: tuple[int, ...] = (), is_kwargs: bool = False) -> Any:
    """Return a JSON value that is equal in every process for equal configs and objects."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, datetime.date | range | slice):
        return str(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, SourceModule):
        return [value.name, value.normalise_code()]
    if id(value) in ancestors:
        return ["ancestor", ancestors.index(id(value))]
    ancestors = (*ancestors, id(value))
    if isinstance(value, dict):
        items = [(str(key), _canonicalise(item, ancestors, key == "kwargs")) for key, item in value.items()]
        # The order of other dicts can matter: it sets the column order of `extra_features`, for example.
        return sorted(items, key=itemgetter(0)) if is_kwargs or "class" in value else items
    if isinstance(value, list | tuple | set | frozenset):
        parts = [_canonicalise(item, ancestors) for item in value]
        return sorted(parts, key=str) if isinstance(value, set | frozenset) else parts
    return _canonicalise(_reduce_object(value), ancestors)


def compute_digest(*parts: Any) -> str:
    """Hash configs and picklable objects."""
    return hashlib.sha256(json.dumps(_canonicalise(parts)).encode()).hexdigest()[:32]


def get_training_config(task: dict[str, Any]) -> dict[str, Any]:
    """Return the parts of `task` that determine the fitted model."""
    return {name: task.get(name) for name in ("model", "dataset", "reweighter")}


def find_training_modules(task: dict[str, Any]) -> list[SourceModule]:
    """Return the user's modules that determine the model's scores."""
    return find_user_modules([get_training_config(task), get_custom_operators()])


def compute_training_key(task: dict[str, Any], data_version: str) -> str:
    return compute_digest(get_training_config(task), find_training_modules(task), data_version, version("qlib_film"))


def compute_run_tags(task: dict[str, Any], data_version: str) -> dict[str, str]:
    """Runs with equal training tags fitted the same model. Runs with equal task tags also have the same records."""
    training_key = compute_training_key(task, data_version)
    return {TRAINING_TAG: training_key, TASK_TAG: compute_digest(training_key, task, find_user_modules(task))}
