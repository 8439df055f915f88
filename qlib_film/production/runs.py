"""Select the run that a production command uses."""

from pathlib import Path

from qlib_film.analysis.run_result import RunResult
from qlib_film.errors import InputError, format_names
from qlib_film.experiments.run_store import RunStore
from qlib_film.production import DEFAULT_MODEL_NAME
from qlib_film.production.prediction_log import PredictionLog
from qlib_film.production.registry import ModelRegistry, Promotion
from qlib_film.tracking.store_uri import get_database_path

SOURCE_RUN_TAG = "qlib_film.refit_of"


def _select_default_promotion(promotions: list[Promotion]) -> Promotion | None:
    names = {promotion.model_name: promotion for promotion in promotions}
    if len(names) > 1 and DEFAULT_MODEL_NAME not in names:
        raise InputError(f"Several models are live: {format_names(names)}. Name one.")
    return names.get(DEFAULT_MODEL_NAME) or next(iter(promotions), None)


def select_run(store: RunStore, name: str | None) -> tuple[RunResult, Promotion | None]:
    """Return the run that `name` means, and its promotion if it is live.

    A live model takes precedence over newer runs, both without `name` and under the name of its experiment.
    """
    promotions = ModelRegistry(store.client).get_live_promotions()
    if name in promotions:
        candidates = [promotions[name]]
    else:
        experiment = store.client.get_experiment_by_name(name) if name else None
        candidates = [
            promotion
            for promotion in promotions.values()
            if not name
            or (experiment and store.client.get_run(promotion.run_id).info.experiment_id == experiment.experiment_id)
        ]
    if promotion := _select_default_promotion(candidates):
        return find_run_by_id(store, promotion.run_id), promotion
    result = store.find([name] if name else [])[0]
    return result, next((found for found in promotions.values() if found.run_id == result.recorder.id), None)


def require_promotion(store: RunStore, model_name: str | None) -> Promotion:
    """Return the live version of `model_name`, or of the default model."""
    registry = ModelRegistry(store.client)
    default = None if model_name else _select_default_promotion(list(registry.get_live_promotions().values()))
    return default or registry.require_live_promotion(model_name or DEFAULT_MODEL_NAME)


def find_run_by_id(store: RunStore, run_id: str) -> RunResult:
    """Unlike `RunStore.find`, this reads one run however many the store holds."""
    run = store.client.get_run(run_id)
    is_unnamed = run.info.run_name == "mlflow_recorder"
    return store.make_result(
        run, store.client.get_experiment(run.info.experiment_id).name if is_unnamed else run.info.run_name
    )


def find_source_run(store: RunStore, result: RunResult) -> RunResult:
    """Return the run whose backtest describes `result`: itself, or the run that it was refitted from."""
    source_id = result.recorder.list_tags().get(SOURCE_RUN_TAG)
    return find_run_by_id(store, source_id) if source_id else result


def get_prediction_log(store: RunStore, model_name: str) -> PredictionLog:
    """The log lies beside a SQLite store, and in the working directory for any other."""
    database = get_database_path(store.uri)
    return PredictionLog((database.parent if database else Path.cwd()) / "predictions" / model_name)


def get_data_directory(result: RunResult, override: Path | str | None) -> Path:
    """Return `override`, or else the Qlib directory that the run was trained on."""
    if override:
        return Path(override).expanduser()
    if not result.data_path:
        raise InputError(f"Run {result.name} does not record its Qlib data directory. Name it with --data.")
    if not result.data_path.is_dir():
        raise InputError(
            f"Run {result.name} used {result.data_path}, which does not exist. Name its new location with --data."
        )
    return result.data_path
