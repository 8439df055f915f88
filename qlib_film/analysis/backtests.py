"""Analyses of a run's backtest that need the market data. The run has the artifacts of our PortAnaRecord."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from qlib_film.analysis.attribution import compute_attribution
from qlib_film.analysis.portfolio import summarise_portfolio
from qlib_film.analysis.run_result import RunResult
from qlib_film.backtest.config import PortfolioConfig
from qlib_film.backtest.runner import run_backtest
from qlib_film.console import log_info
from qlib_film.errors import InputError
from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR
from qlib_film.market.reader import QlibDataReader
from qlib_film.risk import load_index_weights

DEFAULT_ACCOUNT_MULTIPLES = (0.1, 10)


def compare_account_sizes(
    run: RunResult, reader: QlibDataReader, accounts: Sequence[float] | None
) -> pd.DataFrame | None:
    """Return the portfolio's summary by account size, the run's own included; None if there is no other size.

    By default the sizes are DEFAULT_ACCOUNT_MULTIPLES of the run's, for a backtest of a year or more.
    """
    config: dict[str, Any] = run.load("portfolio_analysis/config.pkl")
    report, own_account = (
        run.load("portfolio_analysis/report_normal_1day.pkl"),
        PortfolioConfig.parse(config).backtest.account,
    )
    if accounts is None:
        is_long_enough = len(report) >= TRADING_DAYS_PER_YEAR
        accounts = [own_account * multiple for multiple in DEFAULT_ACCOUNT_MULTIPLES if is_long_enough]
    rows = {own_account: summarise_portfolio(report, run.execution)}
    for account in sorted(set(accounts) - {own_account}):
        log_info(f"Backtest for the report with CNY {account:,.0f}")
        dates = {"start_time": report.index[0], "end_time": report.index[-1]}
        result = run_backtest(run.load("pred.pkl"), config, reader, account=account, **dates)
        rows[account] = summarise_portfolio(result.report, result.execution)
    return pd.DataFrame.from_dict(rows, orient="index").sort_index() if len(rows) > 1 else None


def attribute_run(run: RunResult, reader: QlibDataReader) -> dict[str, pd.DataFrame]:
    """Return `compute_attribution` of the run's weights against its benchmark's members."""
    benchmark = run.load("portfolio_analysis/benchmark.pkl")
    if not benchmark["pool"]:
        raise InputError(f"no pool in {reader.root} holds the members of benchmark {benchmark['code']}.")
    index_weights = load_index_weights(reader, benchmark["pool"], benchmark["code"])
    return compute_attribution(reader, run.load("portfolio_analysis/weights.pkl"), run.account, index_weights)
