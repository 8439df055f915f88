"""Records that evaluate the scores."""

import inspect
import io
import math
import time
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field
from qlib.workflow import record_temp
from qlib.workflow.recorder import Recorder

from qlib_film.analysis.importance import compute_tree_importance, list_members
from qlib_film.console import log_info
from qlib_film.errors import InputError
from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR, get_day_range
from qlib_film.market.indexing import locate_index
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.returns import read_forward_returns
from qlib_film.models.members import predict_scores
from qlib_film.options import Options
from qlib_film.qlib_adapter import get_active_reader
from qlib_film.stats import metrics
from qlib_film.stats.sampling import select_every_nth_day
from qlib_film.tracking.artifacts import log_metrics
from qlib_film.tracking.score_cache import TimedScores, pop_test_scores

# Holding periods may overlap by this share of the interval between signals, as 21 days do at month-ends.
_OVERLAP_TOLERANCE = 0.06
_SIGNAL_ANALYSIS_METRICS = ("IC", "ICIR", "Rank IC", "Rank ICIR")
_PRINTED_COLUMNS = dict.fromkeys(["IC", "Rank IC"], "{:.4f}") | {
    "ICIR": "{:.2f}",
    "Rank ICIR": "{:.2f}",
    "Net Long-Short Ann Return": "{:.1%}",
    "Net Long-Short Sharpe": "{:.2f}",
    "Paper Long-Short Sharpe": "{:.2f}",
    "Days": "{:.0f}",
}


def _get_panel_handler(dataset: Any) -> Any:
    """Return the dataset's handler if it states its label span and sampling, as ours do; else None."""
    handler = getattr(dataset, "handler", None)
    return handler if hasattr(handler, "label_span") else None


def _get_holding_schedule(dataset: Any) -> tuple[int, float]:
    """Return the stride between signals whose labels do not overlap, and how many such signals a year has."""
    if not (handler := _get_panel_handler(dataset)):
        return 1, TRADING_DAYS_PER_YEAR
    entry_day, exit_day = handler.label_span
    days_between_signals = round(TRADING_DAYS_PER_YEAR / handler.signals_per_year)
    stride = max(math.ceil((exit_day - entry_day) / days_between_signals - _OVERLAP_TOLERANCE), 1)
    return stride, handler.signals_per_year / stride


class SigAnaRecord(record_temp.SigAnaRecord):
    """Qlib's signal analysis with its long-short figures, annualised for the handler's sampling and horizon."""

    def __init__(
        self, recorder: Recorder, ann_scaler: float | None = None, model: Any = None, dataset: Any = None
    ) -> None:
        stride, periods_per_year = _get_holding_schedule(dataset)
        if stride > 1:
            # Qlib averages overlapping labels, so the label's length sets the scale.
            entry_day, exit_day = dataset.handler.label_span
            periods_per_year = TRADING_DAYS_PER_YEAR / (exit_day - entry_day)
        super().__init__(recorder, ana_long_short=True, ann_scaler=ann_scaler or periods_per_year)

    def _generate(self, **kwargs: Any) -> dict[str, Any] | None:
        # Qlib prints its metrics as a dictionary of NumPy scalars, with a long-short return that pays no costs.
        with redirect_stdout(io.StringIO()):
            artifacts = super()._generate(**kwargs)
        if artifacts:
            log_info(f"Test IC {artifacts['ic.pkl'].mean():.4f}, Rank IC {artifacts['ric.pkl'].mean():.4f}")
        return artifacts


class RankingOptions(Options):
    cost: float = Field(0.003, ge=0, lt=0.1)
    regimes: dict[str | int, tuple[Any, Any]] = Field(default={})


class RankingRecord(record_temp.ACRecordTemp):
    """The FiLM paper's metrics: for the ensemble, each seed, each named regime, and entry a day later."""

    artifact_path = "ranking"
    depend_cls = record_temp.SignalRecord

    def __init__(self, recorder: Recorder, model: Any = None, dataset: Any = None, **options: Any) -> None:
        super().__init__(recorder)
        self.model, self.dataset, self.options = model, dataset, RankingOptions.parse(type(self).__name__, options)
        self.stride, self.periods_per_year = _get_holding_schedule(dataset)

    @classmethod
    def preflight(cls, task: dict[str, Any], **options: Any) -> None:
        for name, (start, end) in RankingOptions.parse(cls.__name__, options).regimes.items():
            days = get_day_range(get_active_reader().days, start, end)
            if days.start > days.stop:
                raise InputError(f"Regime {name} ends on {end}, before it starts on {start}.")

    def _compute_long_short_returns(self, scores: pd.Series, returns: pd.Series) -> pd.DataFrame:
        non_overlapping = scores[select_every_nth_day(scores.index, self.stride)]
        return metrics.compute_long_short_returns(non_overlapping, returns, self.options.cost)

    def _summarise_scores(self, scores: pd.Series, returns: pd.Series) -> dict[str, float]:
        daily, long_short = metrics.compute_daily_ic(scores, returns), self._compute_long_short_returns(scores, returns)
        row = metrics.summarise_ic(daily)
        for convention in ("net", "paper"):
            summary = metrics.summarise_returns(long_short[convention], self.periods_per_year)
            row |= {f"{convention.capitalize()} Long-Short {name}": value for name, value in summary.items()}
        return row | {"Paper Long-Short Turnover": long_short["turnover"].iloc[1:].mean(), "Days": len(daily)}

    def _summarise_subsets(self, scores: pd.Series, returns: pd.Series, reader: QlibDataReader) -> dict[str, Any]:
        """Return the rows for entry a day later, for stocks with a report, and for each regime."""
        rows = {}
        if (handler := _get_panel_handler(self.dataset)) and handler.label_span[0] == 0:
            delayed_returns = read_forward_returns(reader, scores.index, handler.label_span[1:], delay=1)
            rows["next_day"] = self._summarise_scores(scores, delayed_returns.iloc[:, 0])
        if (has_report := _select_rows_with_report(scores.index, reader)).any() and not has_report.all():
            rows["with_reports"] = self._summarise_scores(scores[has_report], returns[has_report])
        dates = scores.index.unique("datetime")
        for name, (start, end) in self.options.regimes.items():
            days = get_day_range(dates.to_numpy(), start, end)
            in_regime = scores.index.get_level_values("datetime").isin(dates[days.start : days.stop])
            if returns[in_regime].notna().any():
                rows[f"regime.{name}"] = self._summarise_scores(scores[in_regime], returns[in_regime])
        return rows

    def _generate(self, **kwargs: Any) -> dict[str, Any]:
        reader, scores = get_active_reader(), self.load("pred.pkl").iloc[:, 0]
        returns = self.load("label.pkl").iloc[:, 0].reindex(scores.index)
        has_model = self.model is not None and self.dataset is not None
        seeds, facts = _measure_model(self.model, self.dataset, scores.index) if has_model else (pd.DataFrame(), {})
        five_day_returns = read_forward_returns(reader, scores.index, [5], delay=1)[5]
        five_day = metrics.summarise_ic(metrics.compute_daily_ic(scores, five_day_returns))
        facts |= {f"Five-Day {name}": five_day[name] for name in ("Rank IC", "Rank ICIR")}

        ensemble = self._summarise_scores(scores, returns)
        rows = {
            f"{'seed' if str(name).isdigit() else 'member.'}{name}": self._summarise_scores(seeds[name], returns)
            for name in seeds
        }
        rows |= self._summarise_subsets(scores, returns, reader)
        log_metrics(self.recorder, {k: v for k, v in ensemble.items() if k not in _SIGNAL_ANALYSIS_METRICS} | facts)
        for name, row in rows.items():
            log_metrics(self.recorder, row, f"{name}.")
        table = pd.DataFrame({"ensemble": ensemble} | rows).T
        log_info(_format_summary(table, facts, self.options.cost))

        long_short = self._compute_long_short_returns(scores, returns)
        artifacts = {
            "summary.pkl": table,
            "facts.pkl": facts,
            "seed_scores.pkl": seeds,
            "long_short.pkl": long_short["paper"],
            "net_long_short.pkl": long_short["net"],
            "history.pkl": _find_history(self.model),
        }
        if has_model and len((importance := _compute_importance(self.model, self.dataset)).columns):
            artifacts["feature_importance.pkl"] = importance
        return artifacts

    def list(self) -> list[str]:
        return ["summary.pkl", "facts.pkl", "seed_scores.pkl", "long_short.pkl", "history.pkl"]


def _format_summary(table: pd.DataFrame, facts: dict[str, float], cost: float) -> str:
    columns = {
        name.replace("Long-Short", "L-S"): table[name].map(template.format)
        for name, template in _PRINTED_COLUMNS.items()
    }
    return (
        f"{pd.DataFrame(columns).to_string()}\n"
        f"L-S is the top quintile less the bottom one. Net pays {cost:.2%} a leg on turnover; "
        "Paper, the FiLM paper's convention, pays it in every period.\n"
        f"Five-day Rank IC from the next close: {facts['Five-Day Rank IC']:.4f}, ICIR {facts['Five-Day Rank ICIR']:.2f}"
    )


def _select_rows_with_report(index: pd.MultiIndex, reader: QlibDataReader) -> np.ndarray:
    """Some data lacks the reports of firms that were later delisted, which a model could exploit."""
    codes, stocks, days = locate_index(reader, index)
    return np.isfinite(reader.read_many(codes, "net_profit", days.min(), days.max() + 1)[stocks, days - days.min()])


def _measure_model(model: Any, dataset: Any, index: pd.Index) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return each seed's or member's test scores, and the model's size, scoring time and validation Rank IC."""
    seeds, facts = pd.DataFrame(), {}
    if hasattr(model, "predict_seeds"):
        if not (cached := pop_test_scores(model, index)):
            start_time = time.perf_counter()
            cached = TimedScores(model.predict_seeds(dataset), time.perf_counter() - start_time)
        seeds, seconds = cached
        facts["Scoring ms per Day"] = 1000 * seconds / len(index.unique("datetime"))
    if hasattr(model, "n_parameters"):
        facts["Parameters"] = model.n_parameters
    if hasattr(model, "valid_rank_ic"):
        facts["Valid Rank IC"] = model.valid_rank_ic
    elif "valid" in getattr(dataset, "segments", ()):
        start_time = time.perf_counter()
        scores = _predict_validation(model, dataset)
        milliseconds = 1000 * (time.perf_counter() - start_time)
        facts.setdefault("Scoring ms per Day", milliseconds / len(scores.index.unique("datetime")))
        facts["Valid Rank IC"] = metrics.compute_daily_ic(scores, _read_validation_labels(dataset))["Rank IC"].mean()
    return seeds, facts


def _predict_validation(model: Any, dataset: Any) -> pd.Series:
    if "segment" in inspect.signature(model.predict).parameters:
        return predict_scores(model, dataset, "valid")
    # Some of Qlib's models predict only the segment named test.
    segments = dataset.segments
    dataset.segments = segments | {"test": segments["valid"]}
    try:
        return predict_scores(model, dataset, "test")
    finally:
        dataset.segments = segments


def _read_validation_labels(dataset: Any) -> pd.Series:
    if _get_panel_handler(dataset):
        return dataset.prepare("valid", "label").iloc[:, 0]
    # The `prepare` of Qlib's time-series datasets returns a sampler, not a frame.
    return dataset.handler.fetch(dataset.segments["valid"], col_set="label").iloc[:, 0]


def _compute_importance(model: Any, dataset: Any) -> pd.DataFrame:
    handler = getattr(dataset, "handler", None)
    return compute_tree_importance(model, handler.get_cols("feature")) if handler else pd.DataFrame()


def _find_history(model: Any) -> pd.DataFrame | None:
    """Return the training history of the model, or of a blend's first network."""
    histories = (getattr(part, "history", None) for part in list_members(model))
    return next((history for history in histories if isinstance(history, pd.DataFrame) and "epoch" in history), None)
