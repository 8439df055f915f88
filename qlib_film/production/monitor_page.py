"""The HTML page of `qlib-film monitor`."""

from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from qlib_film.production.expected_range import CONFIDENCE, WINDOW_DAYS
from qlib_film.production.monitor import MAX_DRIFT, MonitorResult
from qlib_film.report.page import REFERENCE_LINE, Section, Table, plot_series, render_page

_MAX_PLOTTED_FIELD_COUNT = 6
_RANGE_COLOUR = "rgba(31, 119, 180, 0.12)"


def _add_range(figure: go.Figure, low: pd.Series, high: pd.Series) -> go.Figure:
    if low.notna().any():
        trace = {"x": low.index.strftime("%Y-%m-%d"), "mode": "lines", "line_width": 0, "hoverinfo": "skip"}
        figure.add_scatter(y=low.to_numpy(), showlegend=False, **trace)
        figure.add_scatter(y=high.to_numpy(), name="Backtest range", fill="tonexty", fillcolor=_RANGE_COLOUR, **trace)
    return figure


def _make_rank_ic_section(comparison: pd.DataFrame) -> Section:
    note = (
        f"Each logged prediction against its realised return, and the mean over up to {WINDOW_DAYS} trading days. "
        f"The range holds {CONFIDENCE:.0%} of such means if the model performs as in its backtest."
    )
    series = {"Trailing mean": comparison["mean"], "Daily": comparison["value"]}
    figure = plot_series(series, "Prediction date", "Rank IC")
    figure.update_traces(mode="markers", marker_size=4, selector={"name": "Daily"})
    note = note if len(comparison) else "No prediction has a realised return yet."
    return Section("Rank IC", note, [_add_range(figure, comparison["low"], comparison["high"])])


def _make_paper_section(comparison: pd.DataFrame, backtest: pd.Series) -> Section:
    note = (
        "The logged predictions, traded with the run's strategy, account and costs. Returns are net of costs, less "
        "the benchmark's, and summed."
    )
    expected = pd.Series(backtest.mean() * np.arange(1, len(comparison) + 1), comparison.index)
    series = {"Paper portfolio": comparison["value"].cumsum(), "Backtest mean": expected}
    cumulative = plot_series(series, "Date", "Excess return since the first prediction", percent=True)
    cumulative.update_traces(mode="lines", line=REFERENCE_LINE, selector={"name": "Backtest mean"})
    totals = comparison[["mean", "low", "high"]].mul(comparison["count"], axis=0)
    title = f"Excess return over up to {WINDOW_DAYS} days"
    trailing = plot_series({"Paper portfolio": totals["mean"]}, "Date", title, percent=True)
    note = note if len(comparison) else "The paper portfolio starts on the day after the first prediction."
    return Section("Paper portfolio", note, [cumulative, _add_range(trailing, totals["low"], totals["high"])])


def _make_inputs_section(result: MonitorResult) -> Section:
    note = (
        "Coverage is the share of the pool's traded stocks that have a value. Drift is the Kolmogorov-Smirnov distance "
        f"from the training data: 0 for the same distribution, 1 for no overlap, and an alert above {MAX_DRIFT}."
    )
    latest = pd.DataFrame.from_dict(result.predictions[-1].inputs, "index").sort_values("drift", ascending=False)

    def plot_history(column: str, fields: pd.Index) -> go.Figure:
        history = {
            field: pd.Series(
                {pd.Timestamp(day.date): day.inputs[field][column] for day in result.predictions if field in day.inputs}
            )
            for field in fields[:_MAX_PLOTTED_FIELD_COUNT]
        }
        figure = plot_series(history, "Date", column.capitalize(), percent=column == "coverage")
        return figure.update_yaxes(range=[0, 1.02])

    table = latest.rename(columns=lambda name: name.replace("_", " ").capitalize()).T
    items = [
        plot_history("coverage", latest["coverage"].sort_values(kind="stable").index),
        plot_history("drift", latest.index),
        Table(table, percent_rows=["Coverage", "Expected coverage"], ratio_columns=table.columns, percent_decimals=0),
    ]
    return Section("Inputs", note, items)


def write_monitor_page(result: MonitorResult, path: Path | str) -> Path:
    """`path` is an HTML file, or a directory for monitor.html. Return the file's absolute path."""
    checks = pd.DataFrame(result.checks).set_index("name").rename_axis(None).rename(columns=str.capitalize)
    sections = [
        Section("Checks", "", [checks]),
        _make_rank_ic_section(result.rank_ic),
        _make_paper_section(result.excess_return, result.backtest_excess_return),
        *([_make_inputs_section(result)] if result.predictions and result.predictions[-1].inputs else []),
        Section(
            "Versions", "", [result.promotions.set_index("version").rename_axis(None).rename(columns=str.capitalize)]
        ),
    ]
    verdict = f"Alerts: {', '.join(check.name for check in result.alerts)}" if result.alerts else "No alerts"
    title = f"Monitor of {result.promotion.model_name!r} on {result.date:%F}"
    path = Path(path).expanduser()
    path = path if path.suffix.lower() in (".html", ".htm") else path / "monitor.html"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(render_page(title, {verdict: sections}), encoding="utf-8")
    return path.resolve()
