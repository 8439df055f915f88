"""The papers' own figures, for the runs that share their set-up."""

from importlib.resources import files

import numpy as np
import pandas as pd

from qlib_film.analysis.run_result import RunResult
from qlib_film.market.indexing import locate_index
from qlib_film.market.returns import compute_forward_returns

_LABEL_COLUMNS = ["price", "delay", "horizon"]
# Handlers differ on the labels of suspended stocks.
_MIN_EQUAL_LABEL_SHARE = 0.9


def _has_label(run: RunResult, price: str, delay: int, horizon: int) -> bool:
    """Return whether the run's labels on its first day are the returns of `price` with this delay and horizon."""
    labels = run.returns.loc[run.daily.index[:1]].dropna()
    if not run.reader or labels.empty:
        return False
    codes, stocks, days = locate_index(run.reader, labels.index)
    prices = run.reader.read_many(codes, price, days[0], days[0] + delay + horizon + 1)
    expected = compute_forward_returns(prices, np.zeros(1, int), horizon, delay)[stocks, 0]
    return np.isclose(labels, expected, atol=1e-5).mean() >= _MIN_EQUAL_LABEL_SHARE


def load_published_results(run: RunResult) -> pd.DataFrame:
    """Return no rows unless the run has a paper's pool and label, and starts in its first test year."""
    with (files(__package__) / "published.csv").open() as file:
        table = pd.read_csv(file)
    year = str(run.scores.index[0][0].year)
    rows = table[(table["pool"] == run.pool.removesuffix("_annual")) & table["Test period"].str.startswith(year)]
    if rows.empty or not _has_label(run, *rows.iloc[0][_LABEL_COLUMNS]):
        return pd.DataFrame()
    rows = rows.drop(columns=["pool", *_LABEL_COLUMNS]).set_index("Model")
    return rows.rename_axis(None).rename(index="{} (published)".format).dropna(axis=1, how="all")
