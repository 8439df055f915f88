"""Compare a live model's logged predictions with its backtest, and check its data and age."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from qlib_film.analysis.portfolio import compute_excess_returns
from qlib_film.analysis.run_result import RunResult
from qlib_film.backtest.runner import run_backtest
from qlib_film.defaults import RECORDER_URI
from qlib_film.errors import InputError, format_names
from qlib_film.experiments.run_store import RunStore
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.returns import read_forward_returns
from qlib_film.portfolio.schedule import build_extended_dates, list_sampled_days
from qlib_film.production import DEFAULT_MAX_AGE_DAYS, data_checks
from qlib_film.production.expected_range import compare_with_backtest
from qlib_film.production.portfolio_config import get_portfolio_config
from qlib_film.production.prediction_log import LoggedPrediction, PredictionMetadata
from qlib_film.production.promote import list_promotions
from qlib_film.production.registry import Promotion
from qlib_film.production.runs import (
    find_run_by_id,
    find_source_run,
    get_data_directory,
    get_prediction_log,
    require_promotion,
)
from qlib_film.stats.metrics import compute_daily_ic
from qlib_film.stats.sampling import select_spaced_days
from qlib_film.tracking.identity import restore_user_modules

MAX_DRIFT = 0.9
MIN_OBSERVATION_COUNT = 5
_MAX_BACKTEST_DAYS = 250


class Check(NamedTuple):
    """`pending` means that there are too few observations for the check."""

    name: str
    status: Literal["ok", "pending", "ALERT"]
    detail: str


@dataclass(frozen=True)
class MonitorResult:
    """`rank_ic` and `excess_return` are results of `compare_with_backtest`."""

    promotion: Promotion
    date: pd.Timestamp
    checks: list[Check]
    predictions: list[PredictionMetadata]
    rank_ic: pd.DataFrame
    excess_return: pd.DataFrame
    backtest_excess_return: pd.Series
    promotions: pd.DataFrame

    @property
    def alerts(self) -> list[Check]:
        return [check for check in self.checks if check.status == "ALERT"]

    def __str__(self) -> str:
        title = f"Model {self.promotion.model_name!r}, version {self.promotion.version}, on {self.date:%F}"
        return "\n".join([title, *(f"{status:8} {name:16} {detail}" for name, status, detail in self.checks)])


def _make_empty_series() -> pd.Series:
    return pd.Series(index=pd.DatetimeIndex([]), dtype=float)


def _concatenate_scores(predictions: list[LoggedPrediction]) -> pd.Series:
    scores = {pd.Timestamp(prediction.metadata.date).as_unit("ns"): prediction.scores for prediction in predictions}
    return pd.concat(scores, names=["datetime", "instrument"]).sort_index()


def _compute_rank_ic(scores: pd.Series, label_span: tuple[int, int], reader: QlibDataReader, day: int) -> pd.Series:
    """Return the Rank IC against close-to-close returns of each date whose return is known on `day`."""
    entry, exit_ = label_span
    scores = scores[scores.index.get_level_values("datetime").isin(reader.days[: max(day + 1 - exit_, 0)])]
    if scores.empty:
        return _make_empty_series()
    returns = read_forward_returns(reader, scores.index, [exit_ - entry], delay=entry).iloc[:, 0]
    return compute_daily_ic(scores, returns)["Rank IC"]


def _compare_rank_ic(
    predictions: list[LoggedPrediction], source: RunResult, reader: QlibDataReader, day: int
) -> pd.DataFrame:
    live, backtest, label_span = _make_empty_series(), _make_empty_series(), (0, 1)
    if predictions:
        label_span = predictions[-1].metadata.label_span
        live = _compute_rank_ic(_concatenate_scores(predictions), label_span, reader, day)
    if len(live) and source.load("label.pkl") is not None:
        scores = source.scores[select_spaced_days(source.scores.index, _MAX_BACKTEST_DAYS)]
        backtest = _compute_rank_ic(scores, label_span, reader, day)
    return compare_with_backtest(live, backtest, reader.days, label_span[1] - label_span[0])


def _run_paper_portfolio(
    predictions: list[LoggedPrediction], config: dict[str, Any], reader: QlibDataReader, day: int
) -> pd.Series:
    """Return the daily net excess return from trading the first prediction, and then those of the signal days."""
    predictions = [prediction for prediction in predictions if prediction.metadata.date < str(reader.days[day])]
    if not predictions:
        return _make_empty_series()
    dates = build_extended_dates(reader)
    signal_dates = set(dates[list_sampled_days(dates, predictions[-1].metadata.sampling)].astype(str))
    signals = predictions[:1] + [found for found in predictions[1:] if found.metadata.date in signal_dates]
    dates_traded = {"start_time": signals[0].metadata.date, "end_time": reader.days[day]}
    return compute_excess_returns(run_backtest(_concatenate_scores(signals), config, reader, **dates_traded).report)


def _get_backtest_excess_return(source: RunResult, config: dict[str, Any], reader: QlibDataReader) -> pd.Series:
    """A backtest whose benchmark is not comparable with the paper portfolio's is run again."""
    if source.has_legacy_backtest:
        end_time = source.account.index[-1]  # type: ignore[union-attr]
        return compute_excess_returns(run_backtest(source.scores, config, reader, end_time=end_time).report)
    return _make_empty_series() if source.account is None else compute_excess_returns(source.account)


def _check_range(name: str, comparison: pd.DataFrame, number_format: str, total: bool) -> Check:
    """With `total`, report sums over the window in place of means."""
    count = int(comparison["count"].iloc[-1]) if len(comparison) else 0
    if count < MIN_OBSERVATION_COUNT:
        return Check(name, "pending", f"{count} of the {MIN_OBSERVATION_COUNT} days needed have a known return.")
    value, low, high = comparison.iloc[-1][["mean", "low", "high"]] * (count if total else 1)
    detail = f"{value:{number_format}} over the last {count} days"
    if np.isnan(low):
        return Check(name, "pending", f"{detail}. The run has no backtest to compare with.")
    expected = f"the backtest's range is {low:{number_format}} to {high:{number_format}}"
    return Check(name, "ALERT" if value < low else "ok", f"{detail}; {expected}.")


def _check_inputs(metadata: PredictionMetadata) -> list[Check]:
    inputs = pd.DataFrame.from_dict(metadata.inputs, "index")
    if inputs.empty:
        return [Check("Input coverage", "pending", "The handler does not list the fields that it reads.")]
    problem = data_checks.describe_incomplete_fields(inputs, metadata.date)
    detail = problem or f"All {len(inputs)} fields have their expected coverage on {metadata.date}."
    checks = [Check("Input coverage", "ALERT" if problem else "ok", detail)]
    drift = inputs["drift"].dropna().sort_values(ascending=False)
    if drift.empty:
        return [*checks, Check("Input drift", "pending", "The pool has too few stocks to measure it.")]
    largest = drift[drift > MAX_DRIFT] if drift.iloc[0] > MAX_DRIFT else drift[:1]
    fields = format_names(f"${field} ({distance:.2f})" for field, distance in largest.items())
    detail = f"Furthest from the training data: {fields}; the limit is {MAX_DRIFT}."
    return [*checks, Check("Input drift", "ALERT" if drift.iloc[0] > MAX_DRIFT else "ok", detail)]


def _check_age(metadata: PredictionMetadata, date: pd.Timestamp, max_age: int) -> Check:
    age = (date - pd.Timestamp(metadata.last_fitted_date)).days
    detail = f"{age:,} of at most {max_age:,} days: version {metadata.version} saw data to {metadata.last_fitted_date}."
    if age > max_age:
        return Check("Model age", "ALERT", f"{detail} Run `qlib-film refit`.")
    return Check("Model age", "ok", detail)


def _check_predictions(predictions: list[PredictionMetadata], reader: QlibDataReader, day: int) -> Check:
    if not predictions or predictions[-1].date != str(reader.days[day]):
        return Check("Prediction", "ALERT", f"None was logged on {reader.days[day]}.")
    day_count = day + 1 - int(np.searchsorted(reader.days, np.datetime64(predictions[0].date)))
    return Check(
        "Prediction", "ok", f"Logged on {len(predictions):,} of {day_count:,} days since {predictions[0].date}."
    )


def _log_latest_prediction(promotion: Promotion, reader: QlibDataReader, recorder: str) -> Check | None:
    """Predict the data's last day. Return an alert if that is refused."""
    # Imported here because loading a model takes longer than everything else in `monitor`.
    from qlib_film.production.predict import predict

    try:
        predict(promotion.model_name, date=reader.days[-1], data=reader.root, recorder=recorder)
    except InputError as error:
        return Check("Prediction", "ALERT", str(error))
    return None


def monitor(
    model_name: str | None = None,
    *,
    date: Any = None,
    max_age: int = DEFAULT_MAX_AGE_DAYS,
    data: Path | str | None = None,
    recorder: str = RECORDER_URI,
) -> MonitorResult:
    """Check a live model as of the close of `date`. The parameters are the options of `qlib-film monitor`.

    If the log has no prediction for the data's last day, that prediction is made first.
    """
    store = RunStore(recorder)
    promotion = require_promotion(store, model_name)
    result, log = find_run_by_id(store, promotion.run_id), get_prediction_log(store, promotion.model_name)
    reader = QlibDataReader(get_data_directory(result, data))
    day = data_checks.find_trading_day(reader, date)
    close_date = pd.Timestamp(reader.days[day])
    refusal = None
    if day == len(reader.days) - 1 and not log.has_prediction(f"{close_date:%F}"):
        refusal = _log_latest_prediction(promotion, reader, recorder)
    predictions = log.read_predictions(f"{close_date:%F}")
    metadata = [prediction.metadata for prediction in predictions]

    source = find_source_run(store, result)
    restore_user_modules(source.recorder, check=False)
    config = get_portfolio_config(source.task)
    rank_ic = _compare_rank_ic(predictions, source, reader, day)
    paper, backtest = _make_empty_series(), _make_empty_series()
    if source.account is not None:
        paper = _run_paper_portfolio(predictions, config, reader, day)
        backtest = _get_backtest_excess_return(source, config, reader) if len(paper) else backtest
    excess_return = compare_with_backtest(paper, backtest, reader.days)

    staleness = data_checks.describe_stale_data(reader) if date is None else None
    checks = [
        Check("Data", "ALERT" if staleness else "ok", staleness or f"{reader.root} includes {close_date:%F}."),
        refusal or _check_predictions(metadata, reader, day),
        *([*_check_inputs(metadata[-1]), _check_age(metadata[-1], close_date, max_age)] if metadata else []),
        _check_range("Rank IC", rank_ic, "z.3f", total=False),
    ]
    if source.account is not None:
        checks.append(_check_range("Paper excess", excess_return, "+z.1%", total=True))
    promotions = list_promotions(promotion.model_name, recorder=recorder)
    return MonitorResult(promotion, close_date, checks, metadata, rank_ic, excess_return, backtest, promotions)
