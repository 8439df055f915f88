import numpy as np
import pandas as pd
import pytest
from qlib.data import D

from qlib_film.analysis import diagnostics
from tests.helpers import make_film_dataset


def test_a_pure_style_has_full_exposure_and_no_residual(reader):
    frame = make_film_dataset().prepare("test")
    scores = frame["turn20"] + 0.02 * np.random.default_rng(0).standard_normal(len(frame))
    row = diagnostics.compute_exposures(scores, frame["turn20"], diagnostics.load_styles(frame.index, reader))
    assert row["Turnover"] > 0.99 and abs(row["Size"]) < 0.5 and 0 < row["Industry R2"] < 0.3
    assert row["Rank IC"] > 0.99 and abs(row["Residual Rank IC"]) < 0.2


def test_horizons_start_at_the_next_close(reader):
    codes = [f"SH6000{number:02}" for number in range(12)]
    future = D.features(codes, ["Ref($close, -6) / Ref($close, -1)"], "2019-03-01", "2019-03-29").iloc[:, 0].dropna()
    rank_ic = diagnostics.compute_rank_ic_by_horizon(future.swaplevel().sort_index(), reader)
    assert rank_ic[5] == pytest.approx(1) and (rank_ic.drop(5) < 0.95).all()


@pytest.mark.parametrize(("day_count", "expected_count"), [(250, 250), (251, 126), (1000, 250)])
def test_subsampling_keeps_whole_days_within_the_limit(day_count, expected_count):
    days = pd.date_range("2020-01-01", periods=day_count)
    scores = pd.Series(0.0, pd.MultiIndex.from_product([days, ["a", "b"]], names=["datetime", "instrument"]))
    assert len(diagnostics.subsample_days(scores)) == 2 * expected_count
