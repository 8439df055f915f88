"""Attribute a portfolio's daily excess return to the risk model's factors, for any strategy's weights."""

import numpy as np
import pandas as pd

from qlib_film.errors import InputError
from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.returns import forward_fill
from qlib_film.risk import STYLE_NAMES, IndexWeights, RiskModel, load_risk_model
from qlib_film.risk.model import MARKET

REALIZED_WINDOW = 60
# A holding that was suspended before the first day needs its last close. A longer suspension counts as no return.
_PRICE_LOOKBACK_DAYS = 500
_GROUPS = ["market", "styles", "industries"]


def _locate_first_day(reader: QlibDataReader, dates: pd.Index) -> int:
    days = dates.to_numpy().astype("datetime64[D]")
    start = int(np.searchsorted(reader.days, days[0])) if len(days) else 0
    if not len(days) or not np.array_equal(reader.days[start : start + len(days)], days):
        raise InputError(f"The dates of `report` must be consecutive trading days of the calendar in {reader.root}.")
    return start


def _read_returns(reader: QlibDataReader, codes: list[str], start: int, stop: int) -> np.ndarray:
    """Return the total returns of days `start` + 1 to `stop`, shape (days, codes); 0 while suspended."""
    first = max(start - _PRICE_LOOKBACK_DAYS, 0)
    close = forward_fill(reader.read_many(codes, "close", first, stop))[:, start - first :].T.astype(np.float64)
    return np.nan_to_num(close[1:] / close[:-1] - 1)


def _group_factors(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with (group, factor) columns, ordered market, styles, industries."""
    columns = {name: 0 if name == MARKET else 1 if name in STYLE_NAMES else 2 for name in frame.columns}
    names = sorted(columns, key=columns.__getitem__)
    labels = pd.MultiIndex.from_tuples([(_GROUPS[columns[name]], name) for name in names], names=["group", "factor"])
    return frame[names].set_axis(labels, axis=1)


def compute_attribution(
    reader: QlibDataReader,
    weights: pd.DataFrame,
    report: pd.DataFrame,
    index_weights: IndexWeights,
    risk_model: RiskModel | None = None,
) -> dict[str, pd.DataFrame]:
    """Return the frames `contributions`, `factor_contributions`, `exposures` and `tracking_error`, indexed by date.

    `weights` is dates by codes: each holding's share of the account at the close. `report` is Qlib's daily portfolio
    report, with the columns `return` (before costs), `cost` and `bench`. Each row of `contributions` sums to
    return - cost - bench. docs/risk.md defines the columns.
    """
    dates, risk_model = report.index, risk_model or load_risk_model(reader)
    start = _locate_first_day(reader, dates)
    stop = start + len(dates)
    if len(missing := dates.difference(weights.index)):
        raise InputError(f"`weights` has no row for {missing[0]:%Y-%m-%d}; expected one for each date of `report`.")
    benchmark = pd.DataFrame(index_weights.get_weight_matrix(start, stop).T, dates, index_weights.codes)
    codes = sorted({*weights.columns, *benchmark.columns[benchmark.any()]})
    held, members = (
        np.nan_to_num(frame.reindex(dates, columns=codes).to_numpy(float)) for frame in (weights, benchmark)
    )
    # Before the first purchase there is no portfolio to compare, and the benchmark has not started.
    is_started = np.logical_or.accumulate(held.any(axis=1))
    members = members * is_started[:, None]
    active = held - members

    daily_exposures, variances = [], []
    for day, all_weights in enumerate(active, start):
        columns = np.flatnonzero(all_weights)
        snapshot, active_weights = risk_model.get_snapshot(day, [codes[i] for i in columns]), all_weights[columns]
        daily_exposures.append(dict(zip(snapshot.factor_names, active_weights @ snapshot.exposures, strict=True)))
        variances.append(snapshot.compute_variance(active_weights))
    exposures = pd.DataFrame(daily_exposures, dates).fillna(0)
    exposures = exposures.loc[:, exposures.any() | (exposures.columns == MARKET)]
    factor_returns = risk_model.get_factor_returns(start, stop).set_axis(dates).reindex(columns=exposures.columns)
    factor_contributions = _group_factors((exposures.shift() * factor_returns).fillna(0))

    returns = _read_returns(reader, codes, start, stop)
    held_return, member_return = (np.append(0, (values[:-1] * returns).sum(axis=1)) for values in (held, members))
    member_return = np.where(np.append(False, is_started[:-1]), member_return, np.nan)
    contributions = factor_contributions.T.groupby("group").sum().T.reindex(columns=_GROUPS, fill_value=0.0)
    contributions = contributions[["market", "industries", "styles"]].rename_axis(columns=None)
    contributions["selection"] = np.nan_to_num(held_return - member_return) - contributions.sum(axis=1)
    replication_error = (member_return - report["bench"]).fillna(0)
    gross_excess = report["return"] - report["bench"]
    contributions["trading"] = gross_excess - contributions.sum(axis=1) - replication_error
    contributions["costs"], contributions["benchmark"] = -report["cost"], replication_error

    predicted = pd.Series(variances, dates).where(is_started).shift() ** 0.5
    realized = (gross_excess - report["cost"]).where(predicted.notna()).rolling(REALIZED_WINDOW).std()
    return {
        "contributions": contributions,
        "factor_contributions": factor_contributions,
        "exposures": _group_factors(exposures),
        "tracking_error": pd.DataFrame({"predicted": predicted, "realized": realized}) * TRADING_DAYS_PER_YEAR**0.5,
    }
