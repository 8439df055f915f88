"""Bias statistics: the deviation of returns divided by their forecast volatility, which is 1 for a true forecast."""

import numpy as np
import pandas as pd

from qlib_film.errors import InputError
from qlib_film.market.indexing import build_membership_mask
from qlib_film.market.returns import compute_forward_returns
from qlib_film.risk.model import RiskModel, RiskSnapshot

RANDOM_PORTFOLIO_COUNT, RANDOM_PORTFOLIO_SIZE = 50, 50
MIN_MEMBERS = 10


def _build_test_portfolios(snapshot: RiskSnapshot, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """Return weights of shape (portfolios, codes) for each kind of portfolio."""
    count = len(snapshot.exposures)
    size = min(RANDOM_PORTFOLIO_SIZE, count // 3)
    held = generator.random((RANDOM_PORTFOLIO_COUNT, count)).argpartition(size, axis=1)[:, :size]
    random_weights = np.zeros((RANDOM_PORTFOLIO_COUNT, count))
    np.put_along_axis(random_weights, held, 1 / size, axis=1)
    portfolios = {"random": random_weights, "random_active": random_weights - 1 / count}
    for column, name in enumerate(snapshot.style_names, start=1):
        order, weights = snapshot.exposures[:, column].argsort(kind="stable"), np.zeros(count)
        weights[order[: count // 5]], weights[order[-(count // 5) :]] = -1, 1
        portfolios[name] = weights[None] / (count // 5)
    # Maximise a random score less risk: the inverse covariance times the score, by the Woodbury identity.
    scaled = snapshot.exposures / snapshot.specific_variance[:, None]
    scores = generator.standard_normal((RANDOM_PORTFOLIO_COUNT, count))
    scores += generator.standard_normal((RANDOM_PORTFOLIO_COUNT, scaled.shape[1])) @ snapshot.exposures.T
    capacitance = np.linalg.inv(snapshot.factor_covariance) + snapshot.exposures.T @ scaled
    hedges = scaled @ np.linalg.solve(capacitance, (scores @ scaled).T)
    return portfolios | {"optimized": scores / snapshot.specific_variance - hedges.T}


def compute_bias_statistics(
    model: RiskModel, start_time: str, end_time: str, *, pool: str = "csi_all", horizon: int = 5, seed: int = 0
) -> pd.Series:
    """Return the bias statistic of each kind of test portfolio; above 1, risk was underestimated.

    Portfolios are formed every `horizon` days from the members of `pool` that traded that day:
    `random` holds 50 stocks in equal weights; `random_active` is that less the equal-weighted pool; each style is long
    its top fifth and short its bottom fifth; `optimized` is mean-variance optimal for a random score.
    """
    reader, generator = model.reader, np.random.default_rng(seed)
    start = max(int(np.searchsorted(reader.days, np.datetime64(pd.Timestamp(start_time), "D"))) - 1, 0)
    stop = int(np.searchsorted(reader.days, np.datetime64(pd.Timestamp(end_time), "D"), side="right"))
    if not 0 < horizon < stop - start:
        raise InputError(f"The data from {start_time} to {end_time} holds no period of horizon={horizon} days.")
    members = reader.read_pool(pool)
    codes, offsets = sorted(members), np.arange(0, stop - start - horizon, horizon)
    close = reader.read_many(codes, "close", start, stop)
    is_eligible = build_membership_mask(members, codes, start, stop) & np.isfinite(close)
    standardized: dict[str, list[np.ndarray]] = {}
    for offset, returns in zip(offsets, compute_forward_returns(close, offsets, horizon).T, strict=True):
        rows = np.flatnonzero(is_eligible[:, offset])
        if len(rows) < MIN_MEMBERS:
            continue
        snapshot = model.get_snapshot(start + int(offset), [codes[row] for row in rows])
        for name, weights in _build_test_portfolios(snapshot, generator).items():
            volatility = np.sqrt(horizon * snapshot.compute_variance(weights))
            standardized.setdefault(name, []).append(weights @ returns[rows] / volatility)
    if not standardized:
        raise InputError(f"The pool {pool!r} never has {MIN_MEMBERS} members from {start_time} to {end_time}.")
    return pd.Series({name: np.std(values, ddof=1) for name, values in standardized.items()}, name="bias_statistic")
