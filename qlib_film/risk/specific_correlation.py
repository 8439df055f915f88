"""Sample correlations of specific returns.

Scores select similar stocks, whose specific returns are correlated through factors that the model lacks. With fewer
days than stocks the estimate is singular: it forecasts a given portfolio, and must not be optimised against.
"""

import numpy as np

from qlib_film.risk.covariance import compute_decay
from qlib_film.risk.history import MAX_RETURN

# Chosen on optimised portfolios of 2014 to 2019.
CORRELATION_DAYS, CORRELATION_HALF_LIFE = 240, 60


def compute_specific_loadings(returns: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Scale specific `returns` (days, codes), oldest first, so that column products estimate covariances.

    The result has one row fewer. A column's sum of squares is its entry in `variances` times the weighted share of
    rows that are not NaN, so the correlations of a stock with a short history shrink to 0.
    """
    # Differencing removes the common drift of stocks that were selected by their past returns.
    differences = np.diff(returns.clip(-MAX_RETURN, MAX_RETURN), axis=0)
    weights = compute_decay(CORRELATION_HALF_LIFE) ** np.arange(len(differences))[::-1]
    weights /= weights.sum()
    is_known = np.isfinite(differences)
    loadings = np.where(is_known, differences, 0)
    loadings *= np.sqrt(weights)[:, None]
    squares, coverage = np.einsum("ij,ij->j", loadings, loadings), np.einsum("i,ij->j", weights, is_known)
    loadings *= np.sqrt(variances * coverage / np.where(squares > 0, squares, np.inf))
    return loadings
