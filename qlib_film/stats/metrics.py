"""The FiLM paper's metrics (section 4.3.3). Scores and returns are series indexed by datetime and instrument."""

import numpy as np
import pandas as pd

from qlib_film.stats import performance
from qlib_film.stats.correlation import compute_daily_pearson_ic, compute_daily_rank_ic

QUINTILES = 5


def compute_daily_ic(scores: pd.Series, returns: pd.Series) -> pd.DataFrame:
    """Return the IC and Rank IC of each day on which they are defined."""
    day_indices, days = pd.factorize(scores.index.get_level_values("datetime"), sort=True)
    order = np.argsort(day_indices, kind="stable")
    day_starts = np.searchsorted(day_indices[order], np.arange(len(days) + 1))
    arrays = scores.to_numpy(np.float64)[order], returns.reindex(scores.index).to_numpy(np.float64)[order], day_starts
    columns = {"IC": compute_daily_pearson_ic(*arrays), "Rank IC": compute_daily_rank_ic(*arrays)}
    return pd.DataFrame(columns, pd.DatetimeIndex(days, name="datetime")).dropna()


def summarise_ic(daily: pd.DataFrame) -> dict[str, float]:
    mean, deviation = daily.mean(), daily.std().replace(0, np.nan)
    return {
        "IC": mean["IC"],
        "ICIR": mean["IC"] / deviation["IC"],
        "Rank IC": mean["Rank IC"],
        "Rank ICIR": mean["Rank IC"] / deviation["Rank IC"],
        "Hit Rate": (daily["IC"] > 0).mean(),
        "Signal Stability": deviation["Rank IC"],
    }


def assign_quintiles(values: pd.Series) -> pd.Series:
    """Return 1 for each day's lowest fifth, up to 5. Ties are split in index order."""
    by_day = values.dropna().groupby(level="datetime")
    quintiles = (by_day.rank(method="first") - 1) * QUINTILES // by_day.transform("size") + 1
    return quintiles.astype(int).rename("quintile")


def compute_quintile_returns(quintiles: pd.Series, returns: pd.Series) -> pd.DataFrame:
    """Return the mean return by day and quintile."""
    frame = pd.DataFrame({"quintile": quintiles, "return": returns.reindex(quintiles.index).astype(np.float64)})
    means = frame.dropna().groupby(["datetime", "quintile"])["return"].mean().unstack()
    return means.reindex(columns=range(1, QUINTILES + 1))


def compute_leg_turnover(quintiles: pd.Series) -> pd.Series:
    """Return the share of each leg that is new on each day, averaged over both legs; 1 on the first day."""
    days = quintiles.index.unique("datetime").sort_values()
    shares = []
    for leg in (1, QUINTILES):
        index = quintiles.index[quintiles == leg]
        day_indices = days.get_indexer(index.get_level_values("datetime"))
        keys = pd.factorize(index.get_level_values("instrument"))[0] * (len(days) + 1) + day_indices
        shares.append(pd.Series(~np.isin(keys - 1, keys)).groupby(days[day_indices]).mean())
    return (shares[0] + shares[1]) / 2


def compute_long_short_returns(scores: pd.Series, returns: pd.Series, cost: float) -> pd.DataFrame:
    """Return each day's top quintile less its bottom quintile, after a round-trip `cost` on each leg.

    Column "net" pays it on the share of the leg that is replaced, which is column "turnover". Column "paper" pays it
    on the whole leg in every period (equation 44).
    """
    quintiles = assign_quintiles(scores)
    means, turnover = compute_quintile_returns(quintiles, returns), compute_leg_turnover(quintiles)
    gross = means[QUINTILES] - means[1]
    return pd.DataFrame({"net": gross - 2 * cost * turnover, "paper": gross - 2 * cost, "turnover": turnover}).dropna()


def summarise_returns(returns: pd.Series, periods_per_year: float) -> dict[str, float]:
    """Return equations 45 to 47 for non-overlapping returns."""
    return {
        "Ann Return": performance.compute_compound_annual_return(returns, periods_per_year),
        "Sharpe": performance.compute_sharpe_ratio(returns, periods_per_year),
        "Max Drawdown": performance.compute_drawdown(returns).min(),
    }
