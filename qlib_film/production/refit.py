"""Fit a recorded run's model again on the latest data, as the next walk-forward window."""

from pathlib import Path
from typing import Any

from qlib_film.defaults import RECORDER_URI
from qlib_film.errors import InputError
from qlib_film.experiments.recording import record_run, save_model
from qlib_film.experiments.run_store import RunStore
from qlib_film.models.rolling import fit_latest_window
from qlib_film.production.data_checks import find_trading_day
from qlib_film.production.runs import SOURCE_RUN_TAG, find_run_by_id, find_source_run, get_data_directory, select_run
from qlib_film.production.scoring import check_day, describe_model_inputs
from qlib_film.tracking.identity import VARIANT_TAG, RunIdentity


def refit(
    run: str | None = None,
    *,
    date: Any = None,
    allow_incomplete: bool = False,
    data: Path | str | None = None,
    recorder: str = RECORDER_URI,
) -> RunIdentity:
    """Fit `run` on the data up to `date`, and record the result as a run named EXPERIMENT_refit.

    The parameters are the options of `qlib-film refit`. The new run is not promoted.
    """
    store = RunStore(recorder)
    result, _ = select_run(store, run)
    loaded = store.load_run(result, get_data_directory(result, data))
    source, reader = find_source_run(store, result), loaded.reader
    if not isinstance(model_config := source.task.get("model"), dict):
        raise InputError(f"Run {source.name} has no model config in its task. Refit a run that qrun or compare made.")
    day = find_trading_day(reader, date)
    check_day(loaded, describe_model_inputs(loaded, day), day, allow_incomplete)

    # The extra key changes the run's fingerprint. Otherwise `compare` would evaluate this model on its training data.
    marker = {"refit": {"run_id": loaded.identity.run_id, "date": str(reader.days[day])}}
    config = loaded.config | {"task": source.task | {"model": model_config | marker}}
    config["qlib_init"] = config.get("qlib_init", {}) | {"provider_uri": str(reader.root.resolve())}
    variant = " ".join(filter(None, [store.get_identity(source).variant, f"refit={reader.days[day]}"]))
    tags = {SOURCE_RUN_TAG: source.recorder.id, VARIANT_TAG: variant}
    with record_run(loaded.identity.experiment, f"{loaded.identity.experiment}_refit", config, tags) as new_recorder:
        model = fit_latest_window(loaded.model, model_config, loaded.dataset, day)
        save_model(new_recorder, model, loaded.dataset)
    return store.get_identity(find_run_by_id(store, new_recorder.id), model)
