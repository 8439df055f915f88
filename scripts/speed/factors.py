"""The factor analysis rows: one factor against alphalens-reloaded, and all of Alpha158."""

import contextlib
import io
import tempfile
import warnings
from typing import Any

import numpy as np
import pandas as pd

from speed.inputs import Inputs, Stopwatch

FACTOR, HORIZON = "Corr($close, $volume, 20)", 5


def _write_report(inputs: Inputs, watch: Stopwatch, expression: str) -> Any:
    """The imports are timed too, as the command pays for them."""
    with watch, tempfile.TemporaryDirectory() as directory:
        from qlib_film.analysis.factors import analyse_factors
        from qlib_film.report.factor_report import write_factor_report

        analysis = analyse_factors(expression, inputs.qlib_directory, horizon=HORIZON)
        write_factor_report(analysis, directory)
    return analysis


def factor_ours(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    """Return the daily Rank IC and quintile returns, on the days that have a return at every horizon."""
    from qlib_film.analysis.diagnostics import HORIZONS

    statistics = _write_report(inputs, watch, FACTOR).statistics[FACTOR]
    return np.column_stack([statistics.daily["Rank IC"], statistics.quintile_returns])[: -1 - max(HORIZONS)]


def factor_peer(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    """Alphalens gets the factor's values, prices and our tradability mask untimed, and draws no page."""
    from qlib_film.analysis.diagnostics import HORIZONS
    from qlib_film.analysis.factor_samples import load_factor_samples
    from qlib_film.analysis.factors import DEFAULT_END, DEFAULT_START
    from qlib_film.market.calendar import get_day_range
    from qlib_film.market.reader import QlibDataReader

    reader = QlibDataReader(inputs.qlib_directory)
    days = get_day_range(reader.days, DEFAULT_START, DEFAULT_END)
    samples = load_factor_samples(reader, "csi_all", days, [])
    dates = samples.dates.as_unit("ns")
    stock_indices, day_indices = np.divmod(samples.cells, len(days))
    index = pd.MultiIndex([dates, samples.codes], [day_indices, stock_indices], names=["date", "asset"])
    factor, can_buy = pd.Series(samples.evaluate([FACTOR])[0], index, float), pd.Series(samples.can_buy, index)
    close = pd.DataFrame(reader.read_many(samples.codes, "close", days.start, days.stop).T, dates, samples.codes, float)
    next_close = close.ffill().shift(-1).iloc[:-1]
    with watch, warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        from alphalens import performance, utils

        table = utils.get_clean_factor_and_forward_returns(factor, next_close, periods=HORIZONS, filter_zscore=None)
        rank_ic = performance.factor_information_coefficient(table)[f"{HORIZON}D"].dropna()
        returns, _ = performance.mean_return_by_quantile(table[can_buy.reindex(table.index)], by_date=True)
        performance.quantile_turnover(table["factor_quantile"], 1, HORIZON)
        performance.factor_rank_autocorrelation(table, HORIZON)
    by_quintile = returns[f"{HORIZON}D"].unstack("factor_quantile")
    return pd.concat([rank_ic, by_quintile], axis=1).reindex(dates[: -1 - max(HORIZONS)]).to_numpy()


def library_ours(inputs: Inputs, watch: Stopwatch) -> np.ndarray:
    return _write_report(inputs, watch, "alpha158").summary["Rank IC"].to_numpy()
