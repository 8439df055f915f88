"""A signal's Rank IC by horizon, and its exposure to styles and industries."""

import numpy as np
import pandas as pd

from qlib_film.expressions import evaluate_panel
from qlib_film.market.indexing import locate_index
from qlib_film.market.reader import QlibDataReader
from qlib_film.market.returns import read_forward_returns
from qlib_film.stats.metrics import compute_daily_ic
from qlib_film.stats.regression import compute_daily_residuals
from qlib_film.stats.sampling import select_spaced_days

HORIZONS = (1, 5, 10, 20, 60)
STYLES = {"size": "float_size", "turnover": "turn20", "volatility": "vol20", "industry": "industry"}
# More days than this add time, but little precision.
MAX_DAYS = 250


def subsample_days(scores: pd.Series) -> pd.Series:
    return scores[select_spaced_days(scores.index, MAX_DAYS)]


def compute_rank_ic_by_horizon(scores: pd.Series, reader: QlibDataReader) -> pd.Series:
    """Return the mean Rank IC against returns from the next day's close, for each of HORIZONS."""
    returns = read_forward_returns(reader, scores.index, HORIZONS, delay=1)
    return pd.Series({horizon: compute_daily_ic(scores, returns[horizon])["Rank IC"].mean() for horizon in HORIZONS})


def load_styles(index: pd.MultiIndex, reader: QlibDataReader) -> pd.DataFrame:
    """Return a column for each of STYLES whose fields the data has."""
    codes, stocks, days = locate_index(reader, index)
    distinct_days, columns = np.unique(days, return_inverse=True)
    panel = evaluate_panel(reader, list(STYLES.values()), codes, 0, 0, days=distinct_days)
    return pd.DataFrame(panel[:, stocks, columns].T, index, list(STYLES)).dropna(axis=1, how="all")


def compute_exposures(scores: pd.Series, returns: pd.Series, styles: pd.DataFrame) -> dict[str, float]:
    """Return the rank correlation with each style, the R2 of the industries, and the Rank IC of the residual."""
    styles, returns = styles.reindex(scores.index), returns.reindex(scores.index)
    numeric, industries = styles.drop(columns="industry", errors="ignore"), styles.get("industry")
    row = {style.capitalize(): compute_daily_ic(scores, numeric[style])["Rank IC"].mean() for style in numeric}
    design, ranks = (table.groupby(level="datetime").rank(pct=True) - 0.5 for table in (numeric, scores))
    if industries is not None:
        row["Industry R2"] = 1 - compute_daily_residuals(ranks, design[[]], industries).var() / ranks.var()
    residuals = compute_daily_residuals(ranks, design, industries)
    for name, values in {"Rank IC": scores, "Residual Rank IC": residuals}.items():
        row[name] = compute_daily_ic(values, returns)["Rank IC"].mean()
    return row
