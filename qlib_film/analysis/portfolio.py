"""Performance of a backtest. `report` is Qlib's daily report: return (before costs), cost, bench and turnover."""

import pandas as pd

from qlib_film.backtest.result import compute_fill_rate
from qlib_film.stats import performance

COST_MULTIPLES = (0, 0.5, 1, 2, 4)


def compute_net_returns(report: pd.DataFrame) -> pd.Series:
    return report["return"] - report["cost"]


def compute_excess_returns(report: pd.DataFrame) -> pd.Series:
    return compute_net_returns(report) - report["bench"]


def summarise_portfolio(report: pd.DataFrame, execution: pd.DataFrame | None = None) -> dict[str, float]:
    """Return annualised figures, net of costs. `execution` adds the fill rate, cash and holding count."""
    net, excess = compute_net_returns(report), compute_excess_returns(report)
    summary = {
        "Return": performance.compute_annual_return(net),
        "Benchmark return": performance.compute_annual_return(report["bench"]),
        "Excess": performance.compute_annual_return(excess),
        "Tracking error": performance.compute_annual_volatility(excess),
        "IR": performance.compute_sharpe_ratio(excess),
        "Max drawdown": performance.compute_drawdown(net).min(),
        "Excess drawdown": performance.compute_summed_drawdown(excess).min(),
        "Costs": performance.compute_annual_return(report["cost"]),
        # Qlib's turnover adds purchases and sales.
        "Turnover": performance.compute_annual_return(report["turnover"]) / 2,
    }
    if execution is None:
        return summary
    return summary | {
        "Fill rate": compute_fill_rate(execution),
        "Cash": execution["cash_share"].mean(),
        "Holdings": round(execution["holding_count"].mean()),
    }


def compound_by_period(report: pd.DataFrame, frequency: str) -> pd.DataFrame:
    """Return each calendar period's compounded net return, the benchmark's, and their difference."""
    daily = pd.DataFrame({"Return": compute_net_returns(report), "Benchmark return": report["bench"]})
    table = (1 + daily).groupby(report.index.to_period(frequency)).prod() - 1
    return table.assign(Excess=table["Return"] - table["Benchmark return"])


def summarise_by_year(report: pd.DataFrame, execution: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return a row per calendar year. Returns, costs and turnover are that year's totals, not annualised."""
    rows = {
        year: summarise_portfolio(days, None if execution is None else execution.reindex(days.index))
        | {"Costs": days["cost"].sum(), "Turnover": days["turnover"].sum() / 2, "Days": len(days)}
        for year, days in report.groupby(report.index.to_period("Y"))
    }
    return pd.DataFrame.from_dict(rows, orient="index").assign(**compound_by_period(report, "Y"))


def compute_cost_sensitivity(report: pd.DataFrame) -> pd.DataFrame:
    """Return the summary of the same trades at each of COST_MULTIPLES."""
    rows = {multiple: summarise_portfolio(report.assign(cost=report["cost"] * multiple)) for multiple in COST_MULTIPLES}
    return pd.DataFrame.from_dict(rows, orient="index")
