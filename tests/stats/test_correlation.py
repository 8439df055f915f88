import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qlib_film.stats import correlation


def make_samples(seed):
    """Days of 0 to 40 samples, with ties, missing values and three groups."""
    generator = np.random.default_rng(seed)
    days = np.repeat(np.arange(12), generator.integers(0, 40, 12))
    frame = pd.DataFrame({"day": days, "group": generator.integers(-1, 3, len(days)).astype(np.int16)})
    for name, distinct_count in {"score": generator.choice([1, 3, 1000]), "label": 20}.items():
        values = 1e6 + generator.integers(0, distinct_count, len(days))
        frame[name] = np.where(generator.random(len(days)) < 0.2, np.nan, values)
    return frame, np.searchsorted(days, np.arange(13))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(8))
def test_daily_correlations_equal_pandas(seed):
    frame, day_starts = make_samples(seed)
    functions = {"pearson": correlation.compute_daily_pearson_ic, "spearman": correlation.compute_daily_rank_ic}
    for method, function in functions.items():
        days = (frame[frame["day"] == day] for day in range(12))
        expected = [rows["score"].corr(rows["label"], method=method) for rows in days]
        actual = function(frame["score"].to_numpy(), frame["label"].to_numpy(), day_starts)
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(8))
def test_rank_correlations_within_groups_equal_pandas(seed):
    frame, day_starts = make_samples(seed)
    scores, labels = (
        correlation.rank_values(frame[name].to_numpy(copy=True), day_starts) for name in ("score", "label")
    )
    expected = np.full((12, 3), np.nan)
    for (day, group), rows in frame[frame["group"] >= 0].groupby(["day", "group"]):
        expected[day, group] = rows["score"].corr(rows["label"], method="spearman")
    np.testing.assert_allclose(
        scores.correlate_ranks(labels, frame["group"].to_numpy(copy=True), 3), expected, atol=1e-9
    )


def test_quantiles_equal_qcut_and_ties_share_one():
    for count in range(5, 40):
        values = np.random.default_rng(count).standard_normal(count)
        quantiles = correlation.rank_values(values, np.array([0, count])).assign_quantiles(5)
        # qcut's edges are floats, so an edge that is exactly a value may round to either side of it.
        np.testing.assert_array_equal(quantiles, pd.qcut(values, np.arange(6) / 5 + [0, *[1e-9] * 4, 0], labels=False))
    values = np.array([0, 0, 0, 0, 0, 0, 0, 0, 1, np.nan, 1, 2, 3])
    assert (
        correlation.rank_values(values, np.array([0, 10, 13])).assign_quantiles(5).tolist() == [2] * 8 + [4] + [-1] * 4
    )


@given(st.lists(st.floats(width=32), max_size=30))
def test_float32_ranks_equal_pandas(numbers):
    values = np.array([*numbers, 0.0, -0.0, *numbers[:3]], np.float32)
    ranks = correlation.rank_values(values, np.array([0, 1, len(values)])).ranks
    np.testing.assert_array_equal(ranks[1:], pd.Series(values[1:]).where(np.isfinite).rank())
