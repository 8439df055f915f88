import os

import numpy as np
import pandas as pd
import pytest

from qlib_film.errors import InputError
from qlib_film.market.reader import QlibDataReader
from qlib_film.risk import index_weights, load_index_weights
from tests.risk.helpers import INDEX_CODE, make_planted_market


@pytest.fixture(scope="module")
def small():
    return make_planted_market(stock_count=46)


def compute_distance(weights, market, day):
    """Return the share of the index that is held in the wrong stocks."""
    return (
        weights.get_weights(day).sub(pd.Series(market.index_weights[:, day], market.codes), fill_value=0).abs().sum()
        / 2
    )


def write_snapshots(root, market, days):
    rows = [
        (market.days[day], code, weight)
        for day in days
        for code, weight in zip(market.codes, market.index_weights[:, day], strict=True)
        if weight
    ]
    (root / "index_weights").mkdir()
    pd.DataFrame(rows, columns=["date", "code", "weight"]).to_csv(root / "index_weights/csi300.csv", index=False)


@pytest.mark.parametrize("omitted", [(), ("turn",), ("turn", "volume")])
def test_index_returns_reveal_the_index_weights(small, tmp_path, omitted):
    weights = load_index_weights(small.write(tmp_path, omitted=omitted), "csi300")
    assert not weights.is_official
    assert compute_distance(weights, small, 5) > 0.15
    for day in (499, 700, 799):
        assert compute_distance(weights, small, day) < 0.02


def test_weights_are_float_values_without_index_bars(small, tmp_path):
    weights = load_index_weights(small.write(tmp_path, omitted=[INDEX_CODE]), "csi300").get_weights(760)
    close, volume, turn = (small.fields[name][6:46, 760] for name in ("close", "volume", "turn"))
    assert list(weights.index) == small.codes[6:46]
    np.testing.assert_allclose(weights, (values := close * volume / turn) / values.sum(), rtol=1e-5)


def test_official_weights_drift_with_prices_and_admit_new_members(small, tmp_path):
    small.write(tmp_path, omitted=[INDEX_CODE])
    write_snapshots(tmp_path, small, [380, 480])
    weights = load_index_weights(QlibDataReader(tmp_path), "csi300")
    estimates = load_index_weights(QlibDataReader(tmp_path), "csi300", use_official=False)
    assert weights.is_official and not estimates.is_official
    for day in (380, 479, 499):
        assert compute_distance(weights, small, day) < 1e-6
    after_review, old_members, new_members = weights.get_weights(510), small.codes[6:42], small.codes[42:46]
    np.testing.assert_allclose(after_review[new_members], estimates.get_weights(510)[new_members])
    ratios = after_review[old_members] / small.index_weights[6:42, 510]
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=1e-5)
    assert after_review.sum() == pytest.approx(1) and len(after_review) == 40
    for day in (379, 480 + index_weights.MAX_SNAPSHOT_AGE):
        pd.testing.assert_series_equal(weights.get_weights(day), estimates.get_weights(day))


@pytest.mark.parametrize("stop", [300, 500, 760])
def test_deleting_the_future_changes_no_weight(small, tmp_path, stop):
    results = []
    for name, last in {"whole": None, "truncated": stop}.items():
        small.write(tmp_path / name, last)
        write_snapshots(tmp_path / name, small, [300, 740])
        results.append(load_index_weights(QlibDataReader(tmp_path / name), "csi300").get_weights(stop - 1))
    pd.testing.assert_series_equal(*results, check_exact=True)


def test_a_suspended_member_keeps_its_weight_and_a_split_changes_none(tmp_path):
    market = make_planted_market(stock_count=46, day_count=300)
    expected = load_index_weights(market.write(tmp_path / "plain"), "csi300").get_weights(250)
    market.fields["factor"][10, 250:] *= 2
    for values in market.fields.values():
        values[11, 250:] = np.nan
    weights = load_index_weights(market.write(tmp_path / "changed"), "csi300").get_weights(250)
    np.testing.assert_allclose(weights, expected, rtol=0.08)


def test_equal_weights_reproduce_the_equal_weighted_benchmark(market_directory):
    reader = QlibDataReader(market_directory)
    weights = load_index_weights(reader, "csi_all", "CSI_ALL_EW")
    close = pd.DataFrame(reader.read_many([*weights.codes, "CSI_ALL_EW"], "close", 0, 900).T).ffill()
    returns = close.pct_change().fillna(0).to_numpy()[701:]
    replicated = (weights.get_weight_matrix(700, 899).T * returns[:, :-1]).sum(axis=1)
    months = reader.days[700:900].astype("datetime64[M]")
    same_month = months[1:] == months[:-1]
    np.testing.assert_allclose(replicated[same_month], returns[same_month, -1], atol=1e-6)


def test_days_without_members_or_outside_the_calendar_are_refused(market_directory):
    weights = load_index_weights(QlibDataReader(market_directory), "csi_all")
    with pytest.raises(InputError, match="no members with prices on 2014-01"):
        weights.get_weights(3)
    with pytest.raises(InputError, match="outside the calendar"):
        weights.get_weights(-1)


def test_weights_are_shared_for_one_reader_and_a_new_reader_sees_an_edited_pool(small, tmp_path):
    reader = small.write(tmp_path, stop=30)
    assert load_index_weights(reader, "csi300") is load_index_weights(reader, "csi300", INDEX_CODE.lower())
    (tmp_path / "instruments/csi300.txt").write_text(
        "SH600010\t2016-01-04\t2020-01-01\nSH000300\t2016-01-04\t2020-01-01"
    )
    assert load_index_weights(QlibDataReader(tmp_path), "csi300").get_weights(25).to_dict() == {"SH600010": 1}


def test_unlocked_float_shares_raise_a_weight_until_index_returns_contradict_it(tmp_path):
    market = make_planted_market(stock_count=46, day_count=300)
    plain = load_index_weights(market.write(tmp_path / "plain"), "csi300")
    market.fields["turn"][10, 250:] /= 1.44
    unlocked = load_index_weights(market.write(tmp_path / "unlocked"), "csi300")
    assert (unlocked.get_weights(260) / plain.get_weights(260))[market.codes[10]] == pytest.approx(1, abs=0.03)
    reader = market.write(tmp_path / "without_index")
    os.truncate(reader.root / f"features/{INDEX_CODE.lower()}/close.day.bin", 4 * 251)
    ratios = load_index_weights(reader, "csi300").get_weights(250) / plain.get_weights(250)
    assert ratios[market.codes[10]] == pytest.approx(1.44**0.5, abs=0.03)
