import shutil

import numpy as np
import pytest
import torch
from qlib.contrib.data.handler import Alpha360

from qlib_film.errors import InputError
from qlib_film.panel.scaling import compute_bar_shapes
from tests.helpers import SHORT_SEGMENTS, activate_directory, make_alpha360_dataset

CODES = [f"SH6000{number:02}" for number in range(5)]


def make_qlib_alpha360():
    (start, fit_end), end = SHORT_SEGMENTS["train"], SHORT_SEGMENTS["test"][1]
    return Alpha360(
        instruments=CODES,
        start_time=start,
        end_time=end,
        fit_start_time=start,
        fit_end_time=fit_end,
        label=["Ref($open, -2) / Ref($open, -1) - 1"],
        infer_processors=[
            {"class": "RobustZScoreNorm", "kwargs": {"fields_group": "feature", "clip_outlier": True}},
            {"class": "Fillna", "kwargs": {"fields_group": "feature"}},
        ],
        learn_processors=["DropnaLabel", {"class": "CSRankNorm", "kwargs": {"fields_group": "label"}}],
    )


@pytest.mark.parametrize("has_vwap", [True, False])
def test_equal_to_qlib_s_handler(market_directory, has_vwap):
    if not has_vwap:
        market_directory = shutil.copytree(market_directory, "qlib", ignore=shutil.ignore_patterns("vwap.*", "*.json"))
    activate_directory(market_directory)
    handler, reference = make_alpha360_dataset(instruments=CODES).handler, make_qlib_alpha360()
    for key in ("raw", "infer", "learn"):
        actual, expected = (item.fetch(data_key=key) for item in (handler, reference))
        assert list(actual.columns[:-1]) == list(expected.columns[:-1])
        np.testing.assert_allclose(actual, expected.loc[actual.index], rtol=1e-4, atol=1e-4)
    # Qlib also keeps a row for each suspended day.
    assert reference.fetch(data_key="raw")["CLOSE0"].dropna().index.equals(handler.fetch().index)


def test_statistics_may_not_come_from_the_test_segment(reader):
    with pytest.raises(InputError, match="lies in the test segment"):
        make_alpha360_dataset(fit_end_time="2016-06-01")


def test_bar_shapes_equal_the_expected_logarithms():
    # Close, open, high, low, vwap and volume on two days.
    window = torch.tensor([[[10.0, 10, 10, 10, 10, 100]], [[10.5, 10.1, 10.6, 10, 10, 1e6]]])
    first, second = compute_bar_shapes(window)[:, 0].tolist()
    moves = np.log([10.1 / 10, 10.5 / 10.1, 10.6 / 10.5, 10.1 / 10, 10.5 / 10]) / [0.015, 0.025, 0.015, 0.015, 0.025]
    assert first == [0] * 6 and second == pytest.approx([*moves, 5], abs=1e-4)


def test_the_training_label_can_be_the_standardised_return(reader):
    dataset = make_alpha360_dataset(window=2, learn_return_weight=1)
    learned, returns = (dataset.prepare("train", "label", key).loc["2016-03-01", "label"] for key in ("learn", "infer"))
    assert learned.corr(returns) > 0.99 and learned.std(ddof=0) == pytest.approx(1, abs=0.05)
