import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from qlib_film.stats.ranks import rank_rows

VALUES = st.lists(st.one_of(st.integers(-4, 4).map(float), st.just(np.nan)), min_size=1, max_size=30).map(np.array)


@given(VALUES)
def test_ranks_equal_scipy(values):
    known = np.isfinite(values)
    expected = np.zeros(len(values))
    if known.sum() > 1:
        expected[known] = (stats.rankdata(values[known]) - 1) / (known.sum() - 1) - 0.5
    assert rank_rows(values[None], np.ones((1, len(values)), bool))[0] == pytest.approx(expected, abs=1e-6)


@given(VALUES, VALUES)
def test_non_members_do_not_change_the_ranks_of_members(members, non_members):
    both = np.concatenate([members, non_members])[None]
    ranks = rank_rows(both, np.arange(both.size)[None] < len(members))
    assert np.array_equal(ranks[:, : len(members)], rank_rows(members[None], np.ones((1, len(members)), bool)))
    assert np.abs(ranks).max() <= 0.5


def test_winsorising_ties_the_tails():
    values = np.random.default_rng(0).standard_normal(41)
    expected = (stats.rankdata(values.clip(*np.quantile(values, [0.06, 0.94]))) - 1) / 40 - 0.5
    assert rank_rows(values[None], np.ones((1, 41), bool), winsorise=0.06)[0] == pytest.approx(expected, abs=1e-6)
