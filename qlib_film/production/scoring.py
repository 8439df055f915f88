"""Check and score one day with a loaded run. Qlib's handlers work as well as ours."""

import re
from dataclasses import dataclass

import pandas as pd

from qlib_film.console import log_info
from qlib_film.errors import InputError
from qlib_film.experiments.run_store import LoadedRun
from qlib_film.handlers.base import PanelHandler
from qlib_film.handlers.cloning import clone_dataset, get_label_reach
from qlib_film.market.calendar import get_day_range
from qlib_film.models.members import predict_scores
from qlib_film.models.rolling import Rolling
from qlib_film.portfolio.schedule import Sampling
from qlib_film.production import data_checks


@dataclass(frozen=True)
class ModelInputs:
    """What a run's model was fitted on. `train` holds calendar indices; `last_fitted_day` includes validation."""

    fields: list[str]
    sampling: Sampling
    label_span: tuple[int, int]
    train: range
    last_fitted_day: int


def describe_model_inputs(run: LoadedRun, day: int) -> ModelInputs:
    """For a walk-forward model, describe the window that scores `day`."""
    handler, segments = run.dataset.handler, run.dataset.segments
    if isinstance(run.model, Rolling):
        starts = list(run.model.fits)
        start = max((start for start in starts if start <= run.reader.days[day]), default=starts[0])
        segments = run.model.fits[start][1].segments
    fitted = {name: get_day_range(run.reader.days, *dates) for name, dates in segments.items() if name != "test"}
    days = fitted.get("train", range(0)), max((span.stop for span in fitted.values()), default=0) - 1
    if isinstance(handler, PanelHandler):
        return ModelInputs(handler.required_fields, handler.options.sampling, handler.label_span, *days)
    groups = getattr(handler.data_loader, "fields", None)
    expressions = groups.get("feature", [[]])[0] if isinstance(groups, dict) else []
    fields = sorted(set(re.findall(r"(?<!\$)\$(\w+)", " ".join(expressions))))
    reach = max(get_label_reach(handler), 1) if isinstance(groups, dict) and "label" in groups else 2
    # Qlib's labels start on the day after the signal.
    return ModelInputs(fields, 1, (min(1, reach - 1), reach), *days)


def _list_members(run: LoadedRun, day: int) -> list[str]:
    """Return the stocks that were in the handler's pool on `day` or shortly before."""
    instruments = run.dataset.handler.instruments
    if isinstance(instruments, list):
        return sorted(instruments)
    pool = run.reader.read_pool(instruments if isinstance(instruments, str) else "all")
    start = day - data_checks.RECENT_DAY_COUNT
    return [code for code, spans in pool.items() if any(first <= day and last >= start for first, last in spans)]


def check_day(run: LoadedRun, inputs: ModelInputs, day: int, allow_incomplete: bool) -> pd.DataFrame:
    """Raise InputError if bars or input fields are missing on `day`. Return the result of `measure_inputs`."""
    reader, codes = run.reader, _list_members(run, day)
    traded = data_checks.read_recent_trading(reader, codes, day)
    if not traded[:, -1].any():
        raise InputError(f"No stock of the run's pool has a bar on {reader.days[day]} in {reader.root}.")
    traded_codes = [code for code, has_bar in zip(codes, traded[:, -1], strict=True) if has_bar]
    statistics = data_checks.measure_inputs(reader, inputs.fields, traded_codes, inputs.train, day)
    # Before the last day, missing bars are suspensions, which the backtest saw too.
    problem = data_checks.describe_partial_day(reader, codes, traded) if day == len(reader.days) - 1 else None
    problem = problem or data_checks.describe_incomplete_fields(statistics, str(reader.days[day]))
    if problem and not allow_incomplete:
        raise InputError(f"{problem} Update the data, or pass --allow-incomplete if this is expected.")
    if problem:
        log_info(problem)
    return statistics


def score_day(run: LoadedRun, day: int) -> pd.Series:
    """Return the scores of `day`, indexed by datetime and instrument, from the history up to that day."""
    dataset = clone_dataset(run.dataset, {"test": run.reader.days[[day, day]]}, sampling=1)
    return predict_scores(run.model, dataset, "test").dropna()
