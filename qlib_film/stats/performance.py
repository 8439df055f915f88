"""Annualisation and drawdown of a series of returns.

An annual return is the mean return times the periods in a year, as in Qlib's `risk_analysis`, so that returns, costs
and attributions add up. A year has TRADING_DAYS_PER_YEAR days.
"""

import numpy as np
import pandas as pd

from qlib_film.market.calendar import TRADING_DAYS_PER_YEAR


def compute_annual_return(returns: pd.Series, periods_per_year: float = TRADING_DAYS_PER_YEAR) -> float:
    return float(returns.mean() * periods_per_year)


def compute_compound_annual_return(returns: pd.Series, periods_per_year: float = TRADING_DAYS_PER_YEAR) -> float:
    """Return the geometric annual growth rate; -1 once the capital is lost."""
    return (
        float((1 + returns).clip(lower=0).prod() ** (periods_per_year / len(returns)) - 1) if len(returns) else np.nan
    )


def compute_annual_volatility(returns: pd.Series, periods_per_year: float = TRADING_DAYS_PER_YEAR) -> float:
    """Return the annualised standard deviation. Of excess returns, this is the tracking error."""
    return float(returns.std() * periods_per_year**0.5)


def compute_sharpe_ratio(returns: pd.Series, periods_per_year: float = TRADING_DAYS_PER_YEAR) -> float:
    """Return annual return over annual volatility. Of excess returns, this is the information ratio."""
    volatility = compute_annual_volatility(returns, periods_per_year)
    return compute_annual_return(returns, periods_per_year) / volatility if volatility else np.nan


def compute_drawdown(returns: pd.Series) -> pd.Series:
    """Return the compounded loss since the last peak, at most 0. The starting capital counts as a peak."""
    wealth = (1 + returns).cumprod()
    return wealth / wealth.cummax().clip(lower=1) - 1


def compute_summed_drawdown(returns: pd.Series) -> pd.Series:
    """Return the fall of the cumulative sum from its peak. This is Qlib's drawdown, which suits excess returns."""
    total = returns.cumsum()
    return total - total.cummax()
