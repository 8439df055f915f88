"""Report sections on training, FiLM modulation, feature importance and the learned regime."""

from collections.abc import Iterator
from html import escape

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from qlib_film.analysis.run_result import RunResult
from qlib_film.report.page import COLOURS, Section, Table, make_figure, plot_series

_SMOOTHING_DAYS = 10
_SHOWN_FEATURE_COUNT = 25


def build_training_sections(runs: list[RunResult]) -> Iterator[Section]:
    histories = {run.name: run.load("ranking/history.pkl") for run in runs}
    if all(history is None for history in histories.values()):
        return
    figures = []
    for column, title in {"loss": "Training loss", "valid_rank_ic": "Validation Rank IC"}.items():
        figures.append(figure := make_figure("Epoch", title))
        for position, (name, history) in enumerate(histories.items()):
            for order, (seed, rows) in enumerate(() if history is None else history.groupby("seed")):
                group = {"name": escape(name), "legendgroup": str(position), "showlegend": not order}
                colour = COLOURS[position % len(COLOURS)]
                figure.add_scatter(x=rows["epoch"], y=rows[column], text=f"seed {seed}", marker_color=colour, **group)
    yield Section("Training", "One line per seed.", figures)


def build_model_sections(run: RunResult) -> Iterator[Section]:
    """Yield the sections that explain one run's model, for which it has artifacts."""
    if (importance := run.load("ranking/feature_importance.pkl")) is not None:
        yield _build_tree_importance_section(importance)
    yield from build_film_sections(run.load("film/importance.pkl"), run.load("film/modulation.pkl"))
    if (days := run.load("factors/days.pkl")) is not None:
        yield from _build_regime_sections(days, None if run.account is None else run.account["bench"])


def _build_tree_importance_section(importance: pd.DataFrame) -> Section:
    shown = importance.nlargest(_SHOWN_FEATURE_COUNT, "all")
    figure = plot_series({"all trees": shown["all"]}, "", "Share of split gain", bars=True, percent=True)
    note = (
        f"The {len(shown)} of {len(importance)} features with the largest share of the trees' split gain in training. "
        "A blend's is the weighted mean of its members with trees, and a refitted model's the mean of its windows."
    )
    return Section("Feature importance", note, [figure, *[Table(shown, shown.columns)] * (shown.shape[1] > 2)])


def _build_regime_sections(days: pd.DataFrame, index_returns: pd.Series | None) -> list[Section]:
    seed = days.columns[0][0]
    regimes = days[seed].filter(like="regime")
    if regimes.empty:
        return []
    figure = make_figure("", "Regime, standardised")
    # The regime vector's components are highly correlated, so only the first principal component is drawn.
    components, _, _ = np.linalg.svd(regimes - regimes.mean(), full_matrices=False)
    leading = pd.Series(components[:, 0] * len(regimes) ** 0.5).rolling(_SMOOTHING_DAYS, min_periods=1).mean()
    figure.add_scatter(x=regimes.index, y=leading, name="regime")
    if index_returns is not None:
        level = (1 + index_returns).cumprod()
        figure.add_scatter(x=level.index, y=level, name="index", yaxis="y2", line={"color": "black"})
        figure.update_layout(yaxis2={"overlaying": "y", "side": "right", "showgrid": False, "title": "Index"})
        figure.update_yaxes(tickmode="auto")
    note = f"The first principal component of seed {seed}'s regime vector, averaged over {_SMOOTHING_DAYS} days."
    return [Section("Regime", note, [figure])]


def build_film_sections(
    importance: pd.DataFrame | None = None, modulation: pd.DataFrame | None = None
) -> list[Section]:
    sections = []
    if modulation is not None:
        overall, groups = modulation.iloc[0], modulation.iloc[1:]
        note = (
            f"Gamma averages {overall.gamma:.3f} (deviation {overall.gamma_std:.3f}) and beta {overall.beta:.3f} "
            f"({overall.beta_std:.3f}), over stocks, channels and seeds. Click the legend to show another fundamental."
        )
        sections.append(
            Section("Gamma and beta by quintile", note, [_plot_by_quintile(groups, p) for p in ("gamma", "beta")])
        )
    if importance is not None:
        note = (
            "The drop in Rank IC without each fundamental; in a blend, that of its first fusion ranker. "
            "Error bars are the standard deviation over seeds and repeats."
        )
        sections.append(Section("Importance of each fundamental", note, [_plot_importance(importance)]))
    return sections


def _plot_by_quintile(groups: pd.DataFrame, parameter: str) -> go.Figure:
    figure = make_figure("Quintile, lowest first", f"Mean {parameter}").update_xaxes(dtick=1)
    for position, (name, rows) in enumerate(groups.groupby("fundamental", sort=False)):
        x, visible = rows.index.get_level_values("quintile"), position == 0 or "legendonly"
        figure.add_scatter(x=x, y=rows[parameter], name=escape(str(name)), visible=visible)
    return figure


def _plot_importance(importance: pd.DataFrame) -> go.Figure:
    figure = make_figure("", "Drop in Rank IC")
    order = importance.groupby("fundamental")["rank_ic_drop"].mean().sort_values(ascending=False).index
    for method, rows in importance.groupby("method"):
        drops = rows.groupby("fundamental")["rank_ic_drop"].agg(["mean", "std"]).loc[order]
        figure.add_bar(x=order.map(escape), y=drops["mean"], error_y={"array": drops["std"]}, name=method)
    return figure
