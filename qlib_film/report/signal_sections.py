"""Report sections on the scores: IC, quantile returns and exposures."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from qlib_film.analysis import diagnostics
from qlib_film.analysis.run_result import RunResult
from qlib_film.report.page import Section, Table, plot_series
from qlib_film.stats import metrics


def _get_rank_ic_by_year(run: RunResult) -> pd.Series:
    return run.daily["Rank IC"].groupby(run.daily.index.year).mean()


def _get_rank_ic_by_regime(run: RunResult) -> pd.Series:
    column = run.summary["Rank IC"]
    return column[column.index.str.startswith("regime.")].rename(lambda name: name.removeprefix("regime."))


def _compute_rank_ic_by_horizon(run: RunResult) -> pd.Series | None:
    return run.reader and diagnostics.compute_rank_ic_by_horizon(diagnostics.subsample_days(run.scores), run.reader)


def _compute_quintile_excess(run: RunResult) -> pd.Series:
    means = metrics.compute_quintile_returns(metrics.assign_quintiles(run.scores), run.returns).mean()
    return means - means.mean()


def _load_cumulative_long_short(run: RunResult) -> pd.Series | None:
    returns = run.load("ranking/net_long_short.pkl")
    return None if returns is None else returns.cumsum()


def _load_cumulative_paper_long_short(run: RunResult) -> pd.Series | None:
    """Only for a run that has no figure with costs on turnover."""
    returns = run.load("ranking/long_short.pkl")
    return None if returns is None or "Net Long-Short Sharpe" in run.summary else returns.cumsum()


def _build_exposure_section(runs: list[RunResult]) -> Section:
    if not runs[0].reader:
        return Section("Score exposures", f"Left out: the run's Qlib directory ({runs[0].data_path}) is missing.", [])
    styles = diagnostics.load_styles(diagnostics.subsample_days(runs[0].scores).index, runs[0].reader)
    rows = {
        run.name: diagnostics.compute_exposures(run.scores.reindex(styles.index).dropna(), run.returns, styles)
        for run in runs
    }
    note = "Rank correlation of scores with each style that the data has, and the Rank IC left once all are removed."
    return Section("Score exposures", note, [Table(pd.DataFrame(rows).T, ["Industry R2"])])


def build_signal_sections(runs: list[RunResult]) -> Iterator[Section]:
    def plot_runs(get_series: Callable[[RunResult], Any], x_title: str, y_title: str, **style: bool) -> go.Figure:
        return plot_series({run.name: get_series(run) for run in runs}, x_title, y_title, **style)

    figures = [
        plot_runs(lambda run: run.daily["IC"].cumsum(), "", "Cumulative IC"),
        plot_runs(lambda run: run.daily["Rank IC"].cumsum(), "", "Cumulative Rank IC"),
        plot_runs(_get_rank_ic_by_year, "Year", "Rank IC", bars=True),
        plot_runs(_get_rank_ic_by_regime, "Regime", "Rank IC", bars=True),
        plot_runs(_compute_rank_ic_by_horizon, "Days held from the next close", "Rank IC", bars=True),
    ]
    yield Section("Information coefficient", "Daily correlation of scores with the returns that followed.", figures)
    figures = [
        plot_runs(_compute_quintile_excess, "Quintile, lowest first", "Return over the mean", bars=True, percent=True),
        plot_runs(_load_cumulative_long_short, "", "Long-short with costs on turnover", percent=True),
        plot_runs(_load_cumulative_paper_long_short, "", "Long-short with the paper's costs", percent=True),
    ]
    yield Section(
        "Quantile returns", "Over the label's horizon. Long-short is the top less the bottom quintile, summed.", figures
    )
    yield _build_exposure_section(runs)
