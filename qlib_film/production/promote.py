"""Promote a run to live model, roll a promotion back, and list promotions."""

import pandas as pd

from qlib_film.defaults import RECORDER_URI
from qlib_film.experiments.run_store import RunStore
from qlib_film.production import DEFAULT_MODEL_NAME
from qlib_film.production.registry import ModelRegistry, Promotion, validate_model_name
from qlib_film.production.runs import find_run_by_id, get_data_directory


def promote_run(run: str, model_name: str = DEFAULT_MODEL_NAME, *, recorder: str = RECORDER_URI) -> Promotion:
    """Make `run` the live version of `model_name`. A run that does not load is refused."""
    validate_model_name(model_name)
    store = RunStore(recorder)
    result = store.find([run])[0]
    store.load_run(result, get_data_directory(result, None))
    return ModelRegistry(store.client).promote_run(model_name, result.recorder.id)


def roll_back_promotion(model_name: str = DEFAULT_MODEL_NAME, *, recorder: str = RECORDER_URI) -> Promotion:
    return ModelRegistry(RunStore(recorder).client).roll_back(model_name)


def list_promotions(model_name: str = DEFAULT_MODEL_NAME, *, recorder: str = RECORDER_URI) -> pd.DataFrame:
    """Return one row for each version of `model_name`, oldest first."""
    store = RunStore(recorder)
    registry = ModelRegistry(store.client)
    live_version = registry.require_live_promotion(model_name).version
    rows = [
        {
            "version": promotion.version,
            "status": "live" if promotion.version == live_version else "",
            "promoted at": f"{promotion.created_at:%F %H:%M} UTC",
            "run": find_run_by_id(store, promotion.run_id).name,
            "run id": promotion.run_id,
        }
        for promotion in registry.list_promotions(model_name)
    ]
    return pd.DataFrame(rows)
