"""Report sections on backtests: performance, trading, attribution, risk, and sensitivity to account size and costs."""

import calendar
from collections.abc import Iterator

import pandas as pd

from qlib_film.analysis import portfolio
from qlib_film.analysis.run_result import RunResult
from qlib_film.backtest.result import compute_fill_rate
from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR
from qlib_film.report.page import REFERENCE_LINE, Section, Table, plot_heatmap, plot_series
from qlib_film.stats import performance

_NON_PERCENT_COLUMNS = {"IR", "Holdings", "Days"}
_SENSITIVITY_COLUMNS = ["Excess", "Tracking error", "IR", "Costs", "Turnover", "Fill rate", "Cash", "Holdings"]
_SUMMARY_NOTE = (
    f"Long only, after costs. Annual figures are daily means times {TRADING_DAYS_PER_YEAR}, as in Qlib. Excess is the "
    "return less the benchmark's, IR is excess over tracking error, and turnover is one-way."
)
_LEGACY_NOTE = (
    "Release 0.2.0 or Qlib's own PortAnaRecord ran these backtests. Their benchmark starts before the first purchase "
    "and, if it is a price index, earns no dividends, so excess and IR are wrong, usually too high. They are not "
    "comparable with other runs. Run the workflow again with qlib_film's PortAnaRecord for the right figures."
)


def _make_table(frame: pd.DataFrame) -> Table:
    return Table(frame, set(frame.columns) - _NON_PERCENT_COLUMNS, ratio_columns=["IR"])


def _build_summary(runs: list[RunResult], title: str, note: str) -> Section:
    reports = {run.name: run.account for run in runs if run.account is not None}
    rows = {}
    for run in runs:
        benchmark = run.load("portfolio_analysis/benchmark.pkl")
        rows[run.name] = {"Benchmark": benchmark["code"]} if benchmark else {}
        rows[run.name] |= portfolio.summarise_portfolio(reports[run.name], run.execution)
    net = {name: portfolio.compute_net_returns(report) for name, report in reports.items()}
    excess = {name: portfolio.compute_excess_returns(report) for name, report in reports.items()}
    net[f"benchmark of {runs[0].name}"] = reports[runs[0].name]["bench"]
    curves = {
        "Excess, summed": {name: returns.cumsum() for name, returns in excess.items()},
        "Return, compounded": {name: (1 + returns).cumprod() - 1 for name, returns in net.items()},
        "Excess drawdown": {name: performance.compute_summed_drawdown(returns) for name, returns in excess.items()},
        "Drawdown": {name: performance.compute_drawdown(returns) for name, returns in net.items()},
    }
    figures = [plot_series(series, "", y_title, percent=True) for y_title, series in curves.items()]
    for figure in figures[1::2]:
        figure.data[-1].update(line=REFERENCE_LINE, mode="lines")
    tables = [_make_table(pd.DataFrame.from_dict(rows, orient="index"))]
    if len(runs) > 1:
        years = {name: portfolio.compound_by_period(report, "Y")["Excess"] for name, report in reports.items()}
        tables.append(_make_table(pd.DataFrame(years).T.rename_axis(columns="Excess by year")))
    return Section(title, note, [*tables, *figures])


def build_summary_sections(runs: list[RunResult]) -> Iterator[Section]:
    """Legacy backtests get a section of their own, so that no table or plot mixes them with the others."""
    if current := [run for run in runs if run.execution is not None]:
        yield _build_summary(current, "Portfolio", _SUMMARY_NOTE)
    if legacy := [run for run in runs if run.has_legacy_backtest]:
        yield _build_summary(legacy, "Portfolio (legacy excess return)", f"{_LEGACY_NOTE} {_SUMMARY_NOTE}")


def _build_period_section(title: str, report: pd.DataFrame, execution: pd.DataFrame | None) -> Section:
    years = portfolio.summarise_by_year(report, execution).rename_axis(None)
    excess = portfolio.compound_by_period(report, "M")["Excess"]
    months = excess.groupby([excess.index.year, excess.index.month]).sum().unstack().reindex(columns=range(1, 13))
    months = months.rename(columns=calendar.month_abbr.__getitem__).rename_axis(index=None, columns="Excess")
    note = "Returns are compounded within each period, and excess is their difference. Costs and turnover are totals."
    return Section(title, note, [_make_table(years), _make_table(months)])


def _build_trading_section(report: pd.DataFrame, execution: pd.DataFrame | None) -> Section:
    monthly = report[["turnover", "cost"]].resample("MS").sum()
    figures = [
        plot_series({"turnover": monthly["turnover"] / 2}, "", "One-way turnover by month", percent=True),
        plot_series({"costs": report["cost"].cumsum()}, "", "Costs, summed", percent=True),
    ]
    if execution is not None:
        fill_rates = execution.resample("MS").apply(compute_fill_rate)
        figures.append(plot_series({"fill rate": fill_rates}, "", "Filled over ordered value, by month", percent=True))
    if "cash" in report:
        figures.append(plot_series({"cash": report["cash"] / report["account"]}, "", "Cash at the close", percent=True))
    note = "Turnover, costs and cash are shares of the account. A carried-over order counts again on each day."
    return Section("Trading", note, figures)


def _build_attribution_sections(attribution: dict[str, pd.DataFrame]) -> Iterator[Section]:
    contributions = attribution["contributions"].rename(columns=str.capitalize)
    table = contributions.groupby(contributions.index.year).sum()
    table.loc["Annualised"] = contributions.apply(performance.compute_annual_return)
    table["Excess"] = table.sum(axis=1)
    factors = attribution["factor_contributions"].apply(performance.compute_annual_return)
    figures = [plot_series(dict(contributions.cumsum()), "", "Contribution, summed", percent=True)]
    if "styles" in factors.index.unique(0):
        styles = factors.xs("styles", level=0).sort_values(ascending=False)
        figures.append(plot_series({"styles": styles}, "", "Annual contribution", bars=True, percent=True))
    note = (
        "Sums of daily contributions, which add up to the daily excess. Market is the effect of cash, selection the "
        "stock-specific return, trading the gain from dealing away from the close, and benchmark the return of the "
        "index weights less that of the index."
    )
    yield Section("Attribution", note, [_make_table(table.rename_axis(None)), *figures])

    exposures = attribution["exposures"].resample("MS").mean()
    titles = {"styles": "Style exposure, standard deviations", "industries": "Industry weight"}
    figures = [
        plot_heatmap(exposures.xs(group, axis=1, level=0), title, percent=group == "industries")
        for group, title in titles.items()
        if group in exposures.columns.unique(0)
    ]
    yield Section("Exposures", "The portfolio's less the benchmark's, averaged over each month.", figures)


def _build_risk_section(
    tracking_error: pd.DataFrame, report: pd.DataFrame, relaxations: pd.DataFrame | None
) -> Section:
    predicted = tracking_error["predicted"].dropna()
    excess = portfolio.compute_excess_returns(report).reindex(predicted.index)
    row = {"Predicted": predicted.pow(2).mean() ** 0.5, "Realised": performance.compute_annual_volatility(excess)}
    table = pd.DataFrame(row, ["Tracking error"]).eval("Ratio = Realised / Predicted")
    series = {"predicted": tracking_error["predicted"], "realised": tracking_error["realized"]}
    items = [Table(table, list(row), ratio_columns=["Ratio"]), plot_series(series, "", "Tracking error", percent=True)]
    note = "Annualised. The prediction is the risk model's at the previous close; realised is over the last 60 days."
    if relaxations is not None:
        counts = relaxations.groupby("limit")["datetime"].nunique()
        text = ", ".join(f"{limit} on {count} days" for limit, count in counts.items())
        note += f" The optimiser relaxed {text or 'no limit'}."
    return Section("Predicted and realised risk", note, items)


def _build_sensitivity_section(report: pd.DataFrame, account_sizes: pd.DataFrame | None) -> Section:
    costs = portfolio.compute_cost_sensitivity(report)[["Excess", "IR", "Costs"]]
    tables = [_make_table(costs.rename(index="{:g} x costs".format))]
    note = "Cost multiples reprice the same trades."
    if account_sizes is not None:
        tables.insert(0, _make_table(account_sizes[_SENSITIVITY_COLUMNS].rename(index="CNY {:,.0f}".format)))
        note = f"Each account size is a backtest of its own, with its lots, commissions and volume limits. {note}"
        note += " Slippage is a fixed rate, so a large account's price impact is not included."
    return Section("Account size and costs", note, tables)


def build_detail_sections(run: RunResult) -> Iterator[Section]:
    """Yield the sections on one run's backtest for which it has artifacts."""
    if (report := run.account) is None:
        return
    suffix = " (legacy excess return)" * run.has_legacy_backtest
    yield _build_period_section(f"By year and month{suffix}", report, run.execution)
    yield _build_trading_section(report, run.execution)
    if run.has_legacy_backtest:
        return
    if (attribution := run.load("portfolio_analysis/attribution.pkl")) is None:
        note = "Left out: it needs ReportRecord with `attribution` on, and the members of the benchmark as a pool."
        yield Section("Attribution", note, [])
    else:
        yield from _build_attribution_sections(attribution)
        yield _build_risk_section(attribution["tracking_error"], report, run.load("portfolio_analysis/relaxations.pkl"))
    yield _build_sensitivity_section(report, run.load("portfolio_analysis/account_sizes.pkl"))
