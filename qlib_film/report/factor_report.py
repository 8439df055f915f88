"""The page and the CSV file of a single-factor analysis."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from qlib_film.analysis.factor_statistics import FactorStatistics
from qlib_film.analysis.factors import FactorAnalysis
from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR
from qlib_film.report.page import Section, Table, plot_series, render_page
from qlib_film.report.spreadsheet import write_csv

PLOTTED_FACTOR_COUNT, PRINTED_FACTOR_COUNT = 8, 20
_MAX_LABEL_LENGTH = 48
_IC_COLUMNS = [f"{name}{suffix}" for name in ("Rank IC", "IC") for suffix in ("", " Low", " High", " p", "IR")]
_RETURN_COLUMNS = ["Direction", "Long Excess", "Long-Short", "Turnover", "Autocorrelation", "Coverage"]
_RESIDUAL_COLUMNS = ["Nearest Control", "Nearest Correlation"]
_RESIDUAL_COLUMNS += [f"Residual Rank IC{suffix}" for suffix in ("", " Low", " High", " p")]
_PERCENT_COLUMNS = ("Long Excess", "Long-Short", "Turnover", "Coverage")
_RATIO_COLUMNS = ("Rank ICIR", "ICIR", "Autocorrelation", "Nearest Correlation")


def _describe_analysis(analysis: FactorAnalysis) -> str:
    dates = f"{analysis.dates[0]:%F} to {analysis.dates[-1]:%F}"
    return f"{analysis.pool}, {dates}, {analysis.horizon}-day returns from the next close"


def _make_labels(names: pd.Index) -> dict[str, str]:
    """Return distinct labels that are short enough for a legend."""
    return {
        name: name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: _MAX_LABEL_LENGTH - 8]}... ({number})"
        for number, name in enumerate(names, 1)
    }


def format_factor_summary(analysis: FactorAnalysis) -> str:
    summary = analysis.summary.rename(index=_make_labels(analysis.summary.index)).rename_axis(None)
    templates = dict.fromkeys(["Rank IC", "Rank IC Low", "Rank IC High"], "{:.4f}") | {"Rank ICIR": "{:.2f}"}
    templates |= dict.fromkeys(["Long Excess", "Turnover", "Coverage"], "{:.1%}") | {"Residual Rank IC": "{:.4f}"}
    columns = {name: summary[name].map(template.format, na_action="ignore") for name, template in templates.items()}
    lines = [_describe_analysis(analysis), pd.DataFrame(columns).head(PRINTED_FACTOR_COUNT).to_string(na_rep="")]
    hidden_count = len(summary) - PRINTED_FACTOR_COUNT
    return "\n".join([*lines, f"and {hidden_count} more"] if hidden_count > 0 else lines)


def _build_sections(analysis: FactorAnalysis) -> Iterator[Section]:
    labels, horizon = _make_labels(analysis.summary.index), analysis.horizon
    summary = analysis.summary.rename(index=labels).rename_axis(None)
    plotted = {label: analysis.statistics[name] for name, label in list(labels.items())[:PLOTTED_FACTOR_COUNT]}

    def make_table(columns: list[str]) -> Table:
        return Table(summary[columns], _PERCENT_COLUMNS, ratio_columns=_RATIO_COLUMNS)

    def plot_factors(get: Callable[[FactorStatistics], pd.Series], x: str, y: str, **style: bool) -> go.Figure:
        return plot_series({label: get(statistics) for label, statistics in plotted.items()}, x, y, **style)

    def average_by_year(values: pd.Series) -> pd.Series:
        return values.groupby(values.index.year).mean()

    correction = f", and are corrected for the {len(summary)} factors tried (Bonferroni)" * (len(summary) > 1)
    note = f"Low and High bound a 95% interval. Intervals and p-values allow for autocorrelation{correction}."
    figures = [
        plot_factors(lambda s: s.daily["Rank IC"].cumsum(), "", "Cumulative Rank IC"),
        plot_factors(lambda s: average_by_year(s.daily["Rank IC"]), "Year", "Rank IC", bars=True),
        plot_factors(lambda s: s.rank_ic_by_horizon, "Days held from the next close", "Rank IC", bars=True),
    ]
    group_kinds = next(iter(plotted.values())).rank_ic_by_group
    if "size" in group_kinds:
        x_title = "Third by float market value"
        figures.append(plot_factors(lambda s: s.rank_ic_by_group["size"], x_title, "Rank IC", bars=True))
    yield Section("Information coefficient", note, [make_table(_IC_COLUMNS), *figures])

    note = (
        f"Equal-weighted quintiles, bought at the next close and held for {horizon} days, without stocks that are "
        f"suspended or limit-up at that close. Returns are before costs, less the mean of all stocks, and annualised "
        f"with {TRADING_DAYS_PER_YEAR} days. The long side is quintile 5 for direction 1, and quintile 1 for "
        f"direction -1. Turnover is its share that is new after {horizon} days."
    )
    figures = [
        plot_factors(
            lambda s: s.quintile_returns.apply(analysis.annualise),
            "Quintile, lowest first",
            "Annual excess",
            bars=True,
            percent=True,
        ),
        plot_factors(lambda s: s.long_excess.cumsum() / horizon, "", "Long side's excess, summed", percent=True),
        plot_factors(lambda s: s.long_short.cumsum() / horizon, "", "Long less short side, summed", percent=True),
        plot_factors(lambda s: s.daily["Turnover"].resample("MS").mean(), "", "Turnover", percent=True),
        plot_factors(lambda s: s.daily["Coverage"].resample("MS").mean(), "", "Coverage of the pool", percent=True),
    ]
    yield Section("Quantile returns", note, [make_table(_RETURN_COLUMNS), *figures])

    note = (
        "The residual is the factor's daily rank after regression on the ranks of the control factors below, and on "
        "industries where the data has them. A factor is not its own control."
    )
    figure = plot_factors(lambda s: s.control_correlations, "", "Rank correlation", bars=True)
    yield Section("Against the built-in factors", note, [make_table(_RESIDUAL_COLUMNS), figure])
    if "industry" in group_kinds:
        figure = plot_factors(lambda s: s.rank_ic_by_group["industry"], "", "Rank IC", bars=True)
        yield Section("By industry", "Rank IC within each industry.", [figure])
    definitions = summary.loc[summary["Expression"] != summary.index, ["Expression"]]
    if len(definitions):
        yield Section("Definitions", "", [definitions])


def write_factor_report(analysis: FactorAnalysis, output_directory: Path | str) -> list[Path]:
    """Write factors.csv and report.html, and return their paths."""
    directory, factor_count = Path(output_directory).expanduser().resolve(), len(analysis.statistics)
    title = _make_labels(analysis.summary.index).popitem()[1] if factor_count == 1 else f"{factor_count} factors"
    lead = "Sorted by absolute Rank ICIR. " * (factor_count > 1)
    lead += f"Plots show the first {PLOTTED_FACTOR_COUNT}. " * (factor_count > PLOTTED_FACTOR_COUNT)
    lead += "factors.csv has every factor's figures."
    page = render_page(title, {_describe_analysis(analysis): list(_build_sections(analysis))}, lead)
    directory.mkdir(parents=True, exist_ok=True)
    write_csv(analysis.summary.reset_index(), directory / "factors.csv")
    (directory / "report.html").write_text(page, encoding="utf-8")
    return [directory / "factors.csv", directory / "report.html"]
